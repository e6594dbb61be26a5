"""Runs the checks that every generation worker must pass."""

from collections.abc import Iterable

from scaffold.core.base.errors import ConfigError, ScaffoldError, describe
from scaffold.core.contracts.worker import Worker
from scaffold.testing.conformance_checks import CHECKS
from scaffold.testing.conformance_subject import Subject

WORKER_CHECKS = tuple(CHECKS)


def check_worker(
    worker: Worker, checks: str | Iterable[str] = WORKER_CHECKS, *, timeout: float = 120
) -> dict[str, str]:
    """Check that a worker keeps the contract. Any model will do, even one with random weights.

    A worker that cannot honour a field passes by raising a `ScaffoldError` that names the field.

    Args:
        worker: It is started if need be, and left running.
        checks: One or several names from `WORKER_CHECKS`.
        timeout: Seconds that one generation may take.

    Returns:
        For each check, "passed", or "refused: " and the worker's reason.

    Raises:
        AssertionError: Lists every check that failed.
    """
    names = [checks] if isinstance(checks, str) else list(checks)
    if unknown := [name for name in names if name not in CHECKS]:
        raise ConfigError(f"No check is named {unknown[0]!r}. There are: {', '.join(CHECKS)}.")
    report: dict[str, str] = {}
    failures: dict[str, Exception] = {}
    with Subject(worker, timeout) as subject:
        for name in names:
            run, refusals = CHECKS[name]
            try:
                run(subject)
                report[name] = "passed"
            except Exception as error:
                if isinstance(error, ScaffoldError) and any(w in str(error) for w in refusals):
                    report[name] = f"refused: {describe(error)}"
                else:
                    failures[name] = error
    if failures:
        lines = [f"{type(worker).__name__} failed {len(failures)} of {len(names)} checks:"]
        for name, failure in failures.items():
            lines.append(f"  {name}: {describe(failure).removeprefix('AssertionError: ')}")
        raise AssertionError("\n".join(lines)) from next(iter(failures.values()))
    return report
