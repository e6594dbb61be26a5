"""However bytes are cut into tokens, the text is that of decoding them all and cutting it once."""

import random

import pytest

from scaffold import GenerationTask
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.text import TextScanner
from scaffold.workers.engine.messages import Submit
from scaffold.workers.engine.requests.jobs import GenerationJob
from scaffold.workers.engine.requests.token_bytes import Speller
from scaffold.workers.engine.sampling.sources import Sampling, Source
from scaffold.workers.engine.scheduling.sequence import Sequence

LETTERS = ["a", "b", "ab", " ", "é", "🙂"]
BROKEN = [b"\xff", b"\xf0\x9f", b"\xa9"]
EOS = -7


class Pieces(list):
    @property
    def texts(self):
        return [piece.decode(errors="replace") for piece in self]


def generate(pieces, stops, ends_with_eos):
    """Token n is piece n. Return the generation, and the text that was streamed."""
    tokens = [*range(len(pieces)), *[EOS] * ends_with_eos]
    job = GenerationJob(
        Submit(0, GenerationTask(prompt="x"), stream=True, time=0),
        Sequence(0, [0], 1, limit=len(pieces) + 5 * ends_with_eos),
        Source(Sampling(), []),
        Speller(Pieces(pieces)),
        eos=frozenset([EOS]),
        scanner=TextScanner(stops) if stops else None,
        partial=PartialGeneration([0], 1),
    )
    streamed = ""
    for token in tokens:
        event = job.take(token, None, 0)
        streamed += "".join(each.text for each in event.tokens)
        if event.outcome is not None:
            return event.outcome, streamed
    raise AssertionError("The job did not end.")


@pytest.mark.parametrize("seed", range(10))
def test_text_and_stop_strings(seed):
    rng = random.Random(seed)
    for _ in range(150):
        data = b"".join(rng.choices([*map(str.encode, LETTERS * 3), *BROKEN], k=rng.randint(1, 20)))
        stops = [
            "".join(rng.choices(LETTERS, k=rng.randint(1, 3))) for _ in range(rng.randrange(3))
        ]
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(len(data) + 1)))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        ends_with_eos = rng.random() < 0.5

        result, streamed = generate(pieces, stops, ends_with_eos)

        whole = data.decode(errors="replace")
        found = [
            (whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole
        ]
        assert result.raw_text == streamed == (whole[: min(found)[1]] if found else whole)
        assert result.finish_reason == ("stop" if found or ends_with_eos else "length")
        count = result.usage.completion_tokens
        assert result.token_ids == [*range(len(pieces)), EOS][:count]
        if found:  # Not a token too many.
            before = b"".join(pieces[: count - 1]).decode(errors="replace")
            assert not any(stop in before for stop in stops)
        else:
            assert count == len(pieces) + ends_with_eos
