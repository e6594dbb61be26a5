"""`echo` on `/v1/completions`, against a plain forward pass."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scaffold.controllers import Sample
from scaffold.workers import LocalWorker
from tests.server.harness import Parrot, serving

BOS = 256
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for the route.


@pytest.fixture(scope="module")
def site(tiny_folder):
    worker = LocalWorker(tiny_folder, device="cpu", dtype="float32")
    with worker, serving(worker, {"sample": Sample()}) as site:
        yield site


def echo(site, prompt, **fields):
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True} | fields
    return site.client.completions.create(model="sample", prompt=prompt, **fields)


def test_a_batch_of_ids_gets_the_models_own_values(site, tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    likeliest = model(torch.tensor([[BOS, *b"ab"]])).logits[0, -1].argmax().item()
    prompts = [[BOS, *b"ab", likeliest, *b"cd"], [*b"a longer one"], [BOS]]
    greedy = []
    for ids, choice in zip(prompts, echo(site, prompts).choices, strict=True):
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        first, *values = choice.logprobs.token_logprobs
        no_top, *tops = choice.logprobs.top_logprobs
        assert (first, no_top) == (None, None)
        given = [expected[place, id].item() for place, id in enumerate(ids[1:])]
        assert values == pytest.approx([*given, expected[-1].max().item()], abs=1e-4)
        best = [max(top.values()) for top in tops]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)
        # lm-evaluation-harness compares them exactly.
        greedy.append([value == top for value, top in zip(values, best, strict=True)][:-1])
        assert greedy[-1] == (expected.argmax(-1)[:-1] == torch.tensor(ids[1:])).tolist()
    assert set(greedy[0]) == {True, False}


@pytest.mark.parametrize("text", ["🦜 ok", "a🦜🦜🦜 ok", "a"])
def test_the_tokens_spell_the_prompt(site, tiny_folder, text):
    ids = AutoTokenizer.from_pretrained(tiny_folder).encode(text)
    replies = [echo(site, prompt, max_tokens=0) for prompt in (text, ids, [*text.encode()])]
    as_text, with_bos, bare = (reply.choices[0] for reply in replies)
    assert as_text.logprobs.token_logprobs == pytest.approx(with_bos.logprobs.token_logprobs)
    for choice in (as_text, bare):
        assert choice.text == "".join(choice.logprobs.tokens) == text
        assert all(map(text.startswith, choice.logprobs.tokens, choice.logprobs.text_offset))
    assert replies[1].usage.completion_tokens == 0


def test_the_completion_follows_the_prompt(site):
    fields = {"max_tokens": 5, "logprobs": None}
    expected = "ab" + echo(site, "ab", echo=False, **fields).choices[0].text
    assert echo(site, "ab", **fields).choices[0].text == expected
    chunks = echo(site, [*b"ab"], stream=True, max_tokens=0)
    assert [chunk.choices[0].text for chunk in chunks] == ["ab"]
    assert (
        "".join(each.choices[0].text for each in echo(site, "ab", stream=True, **fields))
        == expected
    )


def test_what_cannot_be_echoed(site):
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        echo(site, "ab", echo=False, max_tokens=0)
    with pytest.raises(openai.BadRequestError, match="outside the model's vocabulary"):
        echo(site, [10**12, 1])
    with (
        serving(Parrot(), {"sample": Sample()}) as other,
        pytest.raises(openai.BadRequestError, match="Send the prompt as token ids"),
    ):
        echo(other, "ab")
