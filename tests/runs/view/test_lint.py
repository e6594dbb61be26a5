"""The page's scripts pass Deno's linter, formatter and type checker, as deno.json sets them."""

import os
import subprocess
from pathlib import Path

import pytest
from deno import find_deno_bin

ROOT = Path(__file__).parents[3]
SCRIPTS = sorted(str(path) for path in (ROOT / "scaffold").rglob("*.js"))


@pytest.mark.parametrize("command", ["lint", "fmt --check", "check"])
def test_the_scripts_pass(command, tmp_path):
    env = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(tmp_path), "NO_COLOR": "1"}
    argv = [find_deno_bin(), *command.split(), *SCRIPTS]
    done = subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
