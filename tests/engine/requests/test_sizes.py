"""What a huge prompt and a long answer cost."""

import pytest

from scaffold import ConfigError
from tests.engine.support import generate, tiny_worker
from tests.models import byte_tokenizer


def test_a_prompt_that_cannot_fit_is_refused_before_it_is_all_tokenised(monkeypatch):
    kind, sizes = type(byte_tokenizer()), []
    encode = kind._encode_plus

    def counting(self, text, *args, **kwargs):
        sizes.append(len(text))
        return encode(self, text, *args, **kwargs)

    huge = "word " * 780_000
    with tiny_worker() as worker:
        monkeypatch.setattr(kind, "_encode_plus", counting)
        for prompt, fields in [(huge, {}), (huge, {"raw": True}), ("a", {"prefix": huge})]:
            with pytest.raises(ConfigError, match=r"has 39\d+ characters.* context of 512"):
                generate(worker, prompt, **fields)
        with pytest.raises(ConfigError, match="has 300000 tokens"):
            generate(worker, [-100] * 300_000)
    assert 0 < sum(sizes) < 50_000
