"""Prompts on their way in, and text on its way out."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from scaffold import ConfigError
from scaffold.workers.engine.requests.token_bytes import TokenBytes
from tests.engine.support import EOS, generate, say, tiny_worker
from tests.models import CHAT_TEMPLATE, SMOL, byte_tokenizer

BOS = 256


def piece_tokenizer(*pieces):
    """In the style of SentencePiece, with a byte for whatever it lacks."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "▁", "a", *pieces]
    backend = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def say_pieces(pieces, **fields):
    tokenizer = piece_tokenizer(*(each for each in pieces if not each.startswith("<0x")))
    script = tokenizer.convert_tokens_to_ids(pieces)
    return say(script, tokenizer=tokenizer, config={"vocab_size": 280}, **fields)


def test_a_stop_string_over_several_tokens_is_neither_returned_nor_streamed():
    result, chunks = say_pieces(["ABC", "DEF", "G", "HI", "J", "K"], stop="DEFGHIJ")
    assert (result.text, chunks, result.finish_reason) == ("ABC", ["ABC"], "stop")
    assert result.usage.completion_tokens == 5


@pytest.mark.parametrize("max_tokens", [2, None])
def test_what_only_began_like_a_stop_string_is_kept(max_tokens):
    result, chunks = say_pieces(["DEF", "G"], stop="DEFGHIJ", max_tokens=max_tokens)
    assert result.text == "".join(chunks) == "DEFG"


def test_leading_spaces_and_byte_tokens_are_spelled_exactly():
    result, chunks = say_pieces(["▁one", "▁two", "<0xC3>", "<0xA9>"])
    assert (result.raw_text, chunks) == (" one twoé", [" one", " two", "é"])


def test_added_pieces_go_through_the_decoder():
    tokenizer = piece_tokenizer()
    tokenizer.add_tokens(["▁▁▁▁"])
    assert TokenBytes(tokenizer)[len(tokenizer) - 1] == b"    "


def test_a_prefix_after_token_ids_gains_no_space():
    result, _ = say_pieces([], prompt=[1, 2], prefix="a")
    assert result.prompt_token_ids == [1, 2, piece_tokenizer().convert_tokens_to_ids("a")]


@pytest.mark.parametrize(
    ("script", "prompt", "chunks"),
    [
        ("a🙂é".encode(), "x", ["a", "🙂", "é"]),
        (b"a\xffb", "x", ["a", "\ufffd", "b"]),
        (b"a\xf0\x9f", "x", ["a", "\ufffd"]),
        ("🙂!".encode()[2:], list("hi🙂".encode()[:-2]), ["\ufffd", "\ufffd", "!"]),
    ],
    ids=["split", "invalid", "cut at the end", "cut in the prompt"],
)
def test_only_whole_characters_come_out(script, prompt, chunks):
    result, streamed = say(script, prompt)
    assert (streamed, result.text) == (chunks, "".join(chunks))


def test_a_real_vocabulary_is_spelled_as_its_tokenizer_decodes_it():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    token_bytes = TokenBytes(tokenizer)
    ids = range(0, len(tokenizer), 3)
    assert [token_bytes.texts[i] for i in ids] == tokenizer.batch_decode([[i] for i in ids])
    assert token_bytes[len(tokenizer) + 5] == b""


@pytest.mark.parametrize("end", [EOS, 258])
def test_one_bos_and_either_eos(end):
    result, _ = say([*b"hi", end, *b"more"], config={"eos_token_id": [EOS, 258]})
    assert result.prompt_token_ids == [BOS, *b"user: x", EOS, *b"assistant: "]
    assert (result.text, result.token_ids, result.finish_reason) == ("hi", [*b"hi", end], "stop")


def test_an_answer_that_quotes_its_prompt_is_kept_whole():
    assert say(b"say it: say it", "say it", raw=True)[0].text == "say it: say it"


@pytest.mark.parametrize(
    ("script", "fields", "reasoning", "text"),
    [
        (b"<think>hm</think>\n4", {}, "hm", "4"),
        (b"m</think>4", {"prefix": "<think>h"}, "m", "4"),
        (b"<think>a STOP</think>4", {"stop": "STOP"}, "a", ""),
        (b"4", {"prompt": "What is this?\n<think>"}, None, "4"),
        (b"hm</think>4", {"prompt": "Q\n<think>", "raw": True}, "hm", "4"),
        (b"hm</think>4", {"prompt": list(b"Q\n<think>")}, "hm", "4"),
        (
            b"hm</think>4",
            {"tokenizer": byte_tokenizer(CHAT_TEMPLATE + "{{ '\n<think>\n' }}")},
            "hm",
            "4",
        ),
    ],
)
def test_thoughts(script, fields, reasoning, text):
    result, _ = say(script, **fields)
    assert (result.reasoning, result.text) == (reasoning, text)


def test_a_thought_that_template_and_prefix_both_open_is_opened_once():
    tokenizer = byte_tokenizer(CHAT_TEMPLATE + "{{ '<think>\n' }}")
    result, _ = say(b"m</think>4", tokenizer=tokenizer, prefix="<think>h")
    assert tokenizer.decode(result.prompt_token_ids).endswith("assistant: <think>\nh")
    assert (result.reasoning, result.text) == ("m", "4")


def test_the_forms_of_a_prompt():
    def ids(prompt, **fields):
        return generate(worker, prompt, max_tokens=1, **fields).prompt_token_ids

    with tiny_worker(tokenizer=byte_tokenizer(CHAT_TEMPLATE + "{{ mood }}")) as worker:
        chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
        assert ids("q", system="s") == ids(chat) == [BOS, *b"system: s", EOS, *ids("q")[1:]]
        assert ids("q", prefix="so") == ids("q", chat_template_kwargs={"mood": "so"})
        assert ids("q", raw=True) == ids("<s>q", raw=True) == [BOS, *b"q"]
        assert ids([1, 2], prefix="a") == [1, 2, *b"a"]
        assert ids("", raw=True) == [BOS]
        with pytest.raises(ConfigError, match="skips the chat template"):
            ids("q", raw=True, system="s")
    with tiny_worker(tokenizer=byte_tokenizer(None)) as worker:
        assert ids("q") == [BOS, *b"q"]
        with pytest.raises(ConfigError, match="has no chat template"):
            ids(chat)
