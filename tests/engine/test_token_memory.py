"""With 20 alternatives a token, a finished sample holds under 500 bytes a token."""

import gc
import sys
from types import ModuleType

import pytest

from scaffold.workers import LocalWorker, OpenAIWorker
from tests.engine.support import generate
from tests.remote.fake_server import FakeServer, delta, usage

TOKENS = 250


def bytes_held(value, beside):
    """The size of all that the value reaches, but for what it shares with another sample."""

    def reach(root):
        found, stack = {}, [root]
        while stack:
            item = stack.pop()
            if id(item) not in found and not isinstance(item, type | ModuleType):
                found[id(item)] = item
                stack += gc.get_referents(item)
        return found

    shared = reach(beside)
    return sum(sys.getsizeof(item) for key, item in reach(value).items() if key not in shared)


def check(worker):
    fields = {"max_tokens": TOKENS, "logprobs": 20, "seed": 0}
    first, second = (generate(worker, "q", **fields) for _ in range(2))
    assert (len(second.logprobs), len(second.logprobs[-1].top_logprobs)) == (TOKENS, 20)
    assert 400 < bytes_held(second, beside=first) / TOKENS < 500


@pytest.mark.parametrize("process", [False, True])
def test_a_local_sample(tiny_folder, process):
    with LocalWorker(tiny_folder, process=process, defaults={"ignore_eos": True}) as worker:
        check(worker)


def test_a_remote_sample():
    def chunk(index):
        top = [{"token": f" w{index + n}", "logprob": -1.0 - n} for n in range(20)]
        return delta(top[0]["token"], logprobs={"content": [top[0] | {"top_logprobs": top}]})

    frames = [*map(chunk, range(TOKENS)), delta(finish="length"), usage(1, TOKENS)]
    with (
        FakeServer(frames, owner="vllm") as server,
        OpenAIWorker("model", base_url=server.url) as worker,
    ):
        check(worker)
