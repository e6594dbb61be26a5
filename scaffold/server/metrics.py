"""What /metrics reports."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from scaffold.core.contracts.results import Usage

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_ENGINE = {
    "running": "Sequences in the engine's batch.",
    "waiting": "Sequences that wait for the engine.",
    "held_pages": "Cache pages that sequences hold.",
}


class Metrics:
    """A label is only ever a name that the operator chose, so clients cannot add series."""

    def __init__(self, engine_stats: Callable[[], Any] | None) -> None:
        self._registry = registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "scaffold", "registry": registry}
        self.active = Gauge("active_requests", "Requests that run or wait.", **common)
        self.refused = Counter("refused_requests", "Requests not admitted.", ["status"], **common)
        self._ended = Counter("requests", "Requests that ended.", ["model", "status"], **common)
        self._tokens = Counter("tokens", "Tokens of whole trees.", ["model", "kind"], **common)
        self._cost = Counter("cost", "What the calls cost, given prices.", ["model"], **common)
        self._seconds = Histogram(
            "request_seconds", "Time, queue included.", ["model"], buckets=_SECONDS, **common
        )
        if engine_stats is not None:
            registry.register(_Engine(engine_stats))

    def record(self, model: str, status: int, seconds: float, usage: Usage) -> None:
        self._ended.labels(model, status).inc()
        self._seconds.labels(model).observe(seconds)
        for kind in ("prompt", "cached", "completion", "reasoning"):
            self._tokens.labels(model, kind).inc(getattr(usage, f"{kind}_tokens"))
        if usage.cost is not None:
            self._cost.labels(model).inc(usage.cost)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _Engine(Collector):
    def __init__(self, stats: Callable[[], Any]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats = self._stats()
        for name, text in _ENGINE.items():
            yield GaugeMetricFamily(f"scaffold_engine_{name}", text, getattr(stats, name))
