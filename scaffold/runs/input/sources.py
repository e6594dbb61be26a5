"""From a path to plain files: a pipe is copied, an archive unpacked, a folder listed."""

import bz2
import gzip
import lzma
import re
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.base.loop import logger

_PACKED_SUFFIX = re.compile(r"\.(?:gz|bz2|xz|zst)$", re.IGNORECASE)
# A data set's folder also holds notes on itself, so only the first kind that is present is read.
_SHARD_KINDS = (".parquet", ".jsonl", ".ndjson", ".csv", ".tsv", ".json")
_SPLIT = re.compile(r"(?<![a-z])(?:train|validation|val|dev|test)(?![a-z])")
_REFUSED = {
    b"PK\x03\x04": "a workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
}


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


@dataclass(frozen=True)
class Source:
    """A file that can be read more than once. `name` and `suffix` are those of the original."""

    path: Path
    name: str
    suffix: str

    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(10)


def name_of(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def sources_of(path: Path, scratch: Path) -> list[Source]:
    """The files behind a path, or behind "-". Copies go into the folder `scratch`."""
    paths = _shards(path) if str(path) != "-" and path.is_dir() else [path]
    return [_plain(each, scratch / str(index)) for index, each in enumerate(paths)]


def _plain(path: Path, copy: Path) -> Source:
    source = Source(path, name_of(path), _suffix(path))
    if str(path) == "-":
        source = _copied(source, sys.stdin.buffer, copy)
    elif not path.is_file():  # A pipe can be read only once.
        with path.open("rb") as pipe:
            source = _copied(source, pipe, copy)
    for magic, unpack in _UNPACKERS.items():
        if re.match(magic, source.head()):
            try:
                with unpack(source.path) as packed:
                    source = _copied(source, packed, copy.with_suffix(".unpacked"))
            except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
                raise ConfigError(f"{source.name} cannot be unpacked. {describe(error)}") from None
            break
    for magic, what in _REFUSED.items():
        if source.head().startswith(magic):
            raise ConfigError(f"{source.name} is {what}.")
    return source


def _copied(source: Source, stream: Any, copy: Path) -> Source:
    with copy.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return Source(copy, source.name, source.suffix)


def _suffix(path: Path) -> str:
    return Path(_PACKED_SUFFIX.sub("", path.name)).suffix.lower()


def _shards(folder: Path) -> list[Path]:
    """A folder's data files, with `part-2` before `part-10`."""
    files = [path for path in folder.rglob("*") if _is_data(path, folder)]
    kind = next((kind for kind in _SHARD_KINDS if kind in map(_suffix, files)), None)
    if kind is None:
        raise ConfigError(f"The folder {folder} holds no Parquet, JSON, CSV or TSV file.")
    shards = sorted((path for path in files if _suffix(path) == kind), key=_in_counting_order)
    names = " ".join(str(path.relative_to(folder)).lower() for path in shards)
    if len(splits := sorted(set(_SPLIT.findall(names)))) > 1:
        raise ConfigError(
            f"The folder {folder} holds the splits {' and '.join(splits)}. "
            "Name one file, or a folder that holds one split."
        )
    if others := [path for path in files if _suffix(path) != kind]:
        logger.warning("Only the %s files of %s are read, and not %s.", kind, folder, others[0])
    return shards


def _is_data(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    is_output = path.name.endswith(".run.json") or Path(f"{path}.run.json").exists()
    return path.is_file() and _suffix(path) in _SHARD_KINDS and not (is_hidden or is_output)


def _in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix())
