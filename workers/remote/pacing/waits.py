"""How long a server asks us to wait, in any of the forms that hosts use."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

_SPAN = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_IN_MESSAGE = re.compile(rf"(?:try again|retry) in ((?:{_SPAN.pattern})+)\b")


def retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif "GMT" in value:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except ValueError:
        return None
    return seconds if seconds >= 0 else None


def until_reset(headers: Mapping[str, str], message: str) -> float | None:
    """The wait after a 429 that has no `Retry-After`."""
    if found := _IN_MESSAGE.search(message):
        return _seconds(found[1])
    resets = {
        kind: seconds
        for kind in ("requests", "tokens")
        if (seconds := _seconds(headers.get(f"x-ratelimit-reset-{kind}", ""))) is not None
    }
    spent = [s for kind, s in resets.items() if headers.get(f"x-ratelimit-remaining-{kind}") == "0"]
    # A reset is when the whole allowance is back. Part of it is back much sooner.
    return min(max(spent) if spent else min(resets.values()), 60.0) if resets else None


def _seconds(text: str) -> float | None:
    """From a bare number of seconds, or from a span such as "1m30.5s"."""
    spans = _SPAN.findall(f"{text}s" if text[-1:].isdigit() else text)
    return sum(float(number) * _UNITS[unit] for number, unit in spans) if spans else None
