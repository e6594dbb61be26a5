"""Which GPUs replicas see, on a private cluster whose four GPUs exist only in Ray's count."""

import os
from functools import partial
from pathlib import Path

import pytest

from scaffold import GenerationTask
from tests.remote.toy import Toy, run, wait_until


@pytest.fixture(scope="module")
def ray_worker():
    import ray

    from scaffold.workers import RayWorker

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
        patch.setattr(ray, "init", partial(ray.init, num_gpus=4))
        yield lambda **options: RayWorker(
            lambda: Toy(salt=f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.getpid()}"), **options
        )
        ray.shutdown()


def seen(worker):
    return sorted(each.removeprefix("toy").split()[0] for each in worker.fingerprint.split(" | "))


def wait_for_free(count):
    import ray

    wait_until(lambda: ray.available_resources().get("GPU", 0) == count)


def test_replicas_get_a_gpu_each_and_keep_no_other_worker_waiting(ray_worker):
    with ray_worker(replicas=4) as spread:
        assert seen(spread) == ["4", "5", "6", "7"]
        with ray_worker(num_gpus=4), ray_worker(replicas=2) as beside:
            assert seen(beside) == ["4,5", "6,7"]


def test_a_lone_replica_sees_all_that_nobody_has_reserved(ray_worker):
    with ray_worker(num_gpus=1) as holder:
        wait_for_free(3)
        with ray_worker() as lone:
            assert sorted([*seen(holder), *seen(lone)[0].split(",")]) == ["4", "5", "6", "7"]


def test_a_replica_whose_machine_is_gone_finds_another(ray_worker):
    import ray

    from scaffold import WorkerError
    from scaffold.workers.ray.gpus import Place

    with ray_worker() as worker:
        [actor] = worker._actors
        actor._place = Place(ray.NodeID.from_random().hex(), ["0"])
        ray.kill(actor._handle)

        def answers():
            try:
                return run(worker, GenerationTask(prompt="a"))
            except WorkerError:
                return None

        before = worker.fingerprint
        wait_until(lambda: answers() and worker.fingerprint != before)
        assert seen(worker) != ["0"]


@pytest.mark.parametrize(
    ("gpus", "replicas", "shares"),
    [
        ({"a": "012"}, 7, "a0 a0 a0 a1 a1 a2 a2"),
        ({"a": "012"}, 2, "a0 a12"),
        ({"a": "0123", "b": "01"}, 6, "a0 a1 a2 a3 b0 b1"),
        ({"a": "0123", "b": "0123"}, 2, "a0123 b0123"),
    ],
)
def test_gpus_are_dealt_evenly(gpus, replicas, shares):
    from scaffold.workers.ray.gpus import deal

    places = deal({node: [*ids] for node, ids in gpus.items()}, replicas)
    assert sorted(place.node + "".join(place.gpus) for place in places) == shares.split()
