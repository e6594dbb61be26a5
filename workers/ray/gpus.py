"""Deals a cluster's GPUs out to replicas that reserve none.

A reservation would be wrong for some factories: remote workers need no GPU, a split model needs
several, and a reward model may share those of the generator. So a replica is only shown its share.
"""

import os
from collections import Counter
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# Ray's count of free GPUs adds up fractions and may be stale, so a request for them can hang.
_ASKING_SECONDS = 30


class Place(NamedTuple):
    node: str
    gpus: list[str]


def find_places(replicas: int) -> list[Place | None]:
    """A place for each replica, on the GPUs that nobody has reserved if there are any."""
    cluster, unused = ray.nodes(), available_resources_per_node()  # type: ignore[no-untyped-call]
    nodes = {n["NodeID"]: int(n["Resources"].get("GPU", 0)) for n in cluster if n["Alive"]}
    free = {node: int(left.get("GPU", 0)) for node, left in unused.items()}
    gpus = _ask(free, reserving=True) or _ask(nodes, reserving=False)
    return [*deal(gpus, replicas)] if gpus else [None] * replicas


def deal(gpus: dict[str, list[str]], replicas: int) -> list[Place]:
    """Share out each node's GPUs as evenly as can be."""
    counts: Counter[str] = Counter()
    for _ in range(replicas):
        counts[min(gpus, key=lambda node: (counts[node] + 1) / len(gpus[node]))] += 1
    places = []
    for node, count in counts.items():
        for number in range(count):
            start, end = (len(gpus[node]) * each // count for each in (number, number + 1))
            places.append(Place(node, gpus[node][start : max(end, start + 1)]))
    return places


def on_node(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _ask(counts: dict[str, int], *, reserving: bool) -> dict[str, list[str]]:
    """The ids of so many GPUs on each node. Ray says which are free only by lending them."""
    # Ray 2.50 would blank CUDA_VISIBLE_DEVICES for a task that reserves no GPU.
    unblanked = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    task = ray.remote(runtime_env={} if reserving else unblanked)(_gpu_ids)
    asked = {
        task.options(num_cpus=0, num_gpus=count * reserving, **on_node(node)).remote(count): node
        for node, count in counts.items()
        if count
    }
    answered, late = ray.wait([*asked], num_returns=len(asked), timeout=_ASKING_SECONDS)
    for question in late:
        ray.cancel(question)
    return {asked[question]: ray.get(question) for question in answered}


def _gpu_ids(count: int) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [*map(str, range(count))]
