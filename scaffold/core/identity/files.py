"""Hashes the files that a worker names, since it may read or run them."""

import ast
import functools
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

_LARGE = 16 << 20  # A larger file counts by its size and its time of change.
_SETTLED_NS = 2_000_000_000  # Two edits closer than this may bear the same time.
_JOURNAL = b'{"format":"scaffold-journal"'


def paths_in(text: str) -> frozenset[str]:
    """The text if it names a file or a folder, or else the files among its words, as a command."""
    if len(text) > 1024 or "\n" in text:
        return frozenset()
    if os.path.exists(path := os.path.expanduser(text)):
        return frozenset([path])
    return frozenset(word for word in text.split() if "." in word and os.path.isfile(word))


def digest_files(paths: Iterable[str | Path]) -> list[str]:
    """A hash for each file, for each module beside a script that it imports, and for a model.

    Other folders do not count, since they may hold anything, the run's own output included.
    """
    found: dict[Path, str] = {}
    waiting = sorted(map(Path, paths))
    while waiting:
        path = waiting.pop()
        if path in found or path.suffix == ".log":
            continue
        if os.path.isfile(path):
            found[path] = _digest(path)
            if path.suffix == ".py":
                waiting += _imported(path, found[path], [path.parent, *_package_root(path)])
        elif os.path.isfile(path / "config.json"):
            waiting += [each for each in sorted(path.iterdir()) if _is_part_of_model(each)]
    return [digest for digest in found.values() if digest]


def module_files(name: str, folder: Path) -> Iterator[Path]:
    """The files under this folder that an import of the module may run."""
    for part in filter(None, name.split(".")):
        folder /= part
        yield from (folder / "__init__.py", folder.with_name(f"{part}.py"))


def _is_part_of_model(path: Path) -> bool:
    return path.name == "config.json" or path.suffix in (".safetensors", ".bin", ".pt", ".gguf")


def _digest(path: Path) -> str:
    status = path.stat()
    if status.st_size > _LARGE:
        return f"{status.st_size} at {status.st_mtime_ns}"
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    read = _read if is_settled else _read.__wrapped__
    return read(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=1024)
def _read(path: Path, *version: int) -> str:
    try:
        content = path.read_bytes()
    except OSError:
        return "unreadable"
    return "" if content.startswith(_JOURNAL) else hashlib.sha256(content).hexdigest()


def _package_root(path: Path) -> list[Path]:
    return [next(each for each in path.absolute().parents if not (each / "__init__.py").exists())]


def _imported(script: Path, digest: str, folders: list[Path]) -> Iterator[Path]:
    for level, name in _imports(script, digest):
        for folder in script.absolute().parents[level - 1 : level] if level else folders:
            yield from module_files(name, folder.absolute())


@functools.lru_cache(maxsize=1024)
def _imports(script: Path, digest: str) -> list[tuple[int, str]]:
    try:
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
    return names
