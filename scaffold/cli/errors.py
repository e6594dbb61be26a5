"""Any error as one line, which points into the user's own code if it came from there."""

import os
import sys
import sysconfig
import traceback

import typer

import scaffold.controllers
import scaffold.workers
from scaffold.cli.terminal import note, printable
from scaffold.core.base.errors import ScaffoldError, UnknownTag, describe

_EXTRAS = {
    "fastapi": "serve",
    "matplotlib": "plot",
    "prometheus_client": "serve",
    "pyarrow": "parquet",
    "starlette": "serve",
    "uvicorn": "serve",
}


def report(heading: str, error: BaseException) -> None:
    if os.environ.get("SCAFFOLD_DEBUG"):
        print(printable("".join(traceback.format_exception(error))), file=sys.stderr)
    note(f"{heading}: {_explain(error)}", "red")


def _explain(error: BaseException) -> str:
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        extra = _EXTRAS[error.name]
        return f"This needs {error.name}. In scaffold's folder, run: pip install '.[{extra}]'"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, UnknownTag):
        return f"{describe(error)} Add one with --worker TAG=MODEL, or with --reward-model."
    if isinstance(error, ScaffoldError | TimeoutError | SyntaxError):
        return describe(error)
    if isinstance(error, SystemExit):
        return (
            f"Your code called sys.exit({error.code!r}){_place(error)} A method returns its "
            'output, and a script\'s own work goes under `if __name__ == "__main__":`.'
        )
    return f"{describe(error).rstrip('.')}{_place(error)} Set SCAFFOLD_DEBUG=1 for the traceback."


def _place(error: BaseException) -> str:
    """The last line of the user's own code that the error came through."""
    libraries = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")),
        *scaffold.__path__,
        *scaffold.controllers.__path__,
        *scaffold.workers.__path__,
        "<",
    )
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries):
            return f" ({frame.filename}, line {frame.lineno})."
    return "."
