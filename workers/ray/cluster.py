"""Finds the user's Ray cluster, or starts a private one."""

import atexit
import functools
import os
import shutil
import site
import tempfile
from pathlib import Path

import ray
from ray._private import ray_constants

_real_home: str | None = None


def connect() -> str | None:
    """Make sure that Ray is up. For a cluster of our own, return the HOME that its actors lack."""
    global _real_home
    if not ray.is_initialized():
        _real_home = None
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
        else:
            _start_private()
            _real_home = str(Path.home())
    return _real_home


@functools.cache  # Ray keeps its access token there, and a later cluster must find the same one.
def _private_home() -> str:
    home = tempfile.mkdtemp(prefix="scaffold-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return home


def _start_private() -> None:
    """Start Ray on this machine, so that it listens on loopback and calls no other host.

    Left alone, Ray listens on the machine's outward address, and asks cloud metadata services
    where it runs, even with its statistics off. Only a file in HOME that names the provider stops
    that, so the cluster gets a HOME of its own.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    settings = {
        "HOME": _private_home(),
        "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface"),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the last variable when it was imported.
    try:
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
