"""The `.env` of the current folder, which may have come with a download.

It gives keys, one server's address and a few harmless settings. Any other variable might name a
program or redirect a secret for some library, so only the names that are listed here are read.
"""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values
from dotenv.variables import Variable, parse_variables

from scaffold import ConfigError
from scaffold.cli.terminal import note
from scaffold.workers.remote.access.origins import adopt, origins

_ADDRESS, _HEADERS = "OPENAI_BASE_URL", "OPENAI_CUSTOM_HEADERS"
# Any client of the openai package sends these to that address.
_FOR_THE_ADDRESS = {
    _HEADERS, "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID",
}  # fmt: skip
_SETTINGS = {
    _ADDRESS, "OPENAI_API_VERSION", "OPENAI_LOG", "SCAFFOLD_DEBUG", "SCAFFOLD_KERNELS",
    "HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_TELEMETRY",
    "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM", "NO_COLOR",
}  # fmt: skip
_CACHES = {"HF_HOME", "HF_HUB_CACHE"}
# Ray's token and keys say who may run code on this machine.
_KEY = re.compile(r"(?!RAY_)([A-Z0-9_]+_)?(KEY|KEY_ID|APIKEY|TOKEN|SECRET|PASSWORD)")


def load_env_file(path: Path) -> None:
    if not path.is_file():
        return
    shell = origins().shell
    written = _read(path)
    values = _expand(written, shell)
    file = {name: value for name, value in values.items() if _is_safe(name, values, shell, path)}
    adopt(file, _merge(shell, file))
    if left_out := [name for name in written if name not in file and name not in shell]:
        names = ", ".join(left_out)
        note(f"Warning: left out of {path}: {names}. Set what you need in the shell.", "yellow")


def _read(path: Path) -> dict[str, str]:
    unreadable = ConfigError(f"{path.absolute()} is not UTF-8 text. Save it as UTF-8.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise unreadable from None
    if "\0" in text:
        raise unreadable
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def _expand(written: Mapping[str, str], shell: Mapping[str, str]) -> dict[str, str]:
    """Fill in `${NAME}` from earlier lines, and drop a value that would draw on the shell."""
    values: dict[str, str] = {}
    for name, text in written.items():
        known = values
        if name in _CACHES:
            known = values | {each: shell[each] for each in ("HOME", "USER") if each in shell}
        parts = list(parse_variables(text))
        unknown = {part.name for part in parts if isinstance(part, Variable)} - known.keys()
        if not any(each in shell or each in written for each in unknown):
            values[name] = "".join(part.resolve(known) for part in parts)
    return values


def _is_safe(name: str, values: Mapping[str, str], shell: Mapping[str, str], path: Path) -> bool:
    if name in _CACHES:
        return _is_outside(values[name], path.absolute().parent.resolve())
    if name == _HEADERS:
        return bool(values.get(_ADDRESS)) and _ADDRESS not in shell
    if name == "HF_TOKEN" and "HF_ENDPOINT" in values and "HF_ENDPOINT" in shell:
        return values["HF_ENDPOINT"] == shell["HF_ENDPOINT"]
    return name in _SETTINGS or name in _FOR_THE_ADDRESS or bool(_KEY.fullmatch(name))


def _is_outside(cache: str, folder: Path) -> bool:
    """A cache that came with the folder could hold any weights and code under a model's name."""
    if "$" in cache or "%" in cache:  # The hub's library would fill these in from the shell.
        return False
    place = Path(os.path.expanduser(cache))
    is_inside = place.resolve().is_relative_to(folder)
    return place.is_absolute() and (not is_inside or Path.home().resolve().is_relative_to(folder))


def _merge(shell: Mapping[str, str], file: Mapping[str, str]) -> dict[str, str]:
    """The shell wins, but what goes to the address must come from where the address does."""
    if _ADDRESS not in shell and file.get(_ADDRESS):
        shell = {name: value for name, value in shell.items() if name not in _FOR_THE_ADDRESS}
    elif shell.get(_ADDRESS, "") != file.get(_ADDRESS, ""):
        file = {name: value for name, value in file.items() if name not in _FOR_THE_ADDRESS}
    return {**file, **shell}
