"""The bytes of each token, so that text can be decoded token by token.

A tokenizer's own `decode` looks at a token's neighbours: it drops a leading space, and turns half a
character into a replacement mark for good.
"""

import codecs
import re
from collections.abc import Iterable
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies show a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class TokenBytes(dict[int, bytes]):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._byte_level = "ByteLevel" in repr(decoder)
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self.texts = _Texts(self)
        # Gemma's runs of spaces are added tokens too, and those need the decoder.
        super().__init__(
            (token, str(added).encode())
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or self._byte_level
        )

    def __missing__(self, token: int) -> bytes:
        self[token] = spelled = self._spell(token)
        return spelled

    def _spell(self, token: int) -> bytes:
        # A model may have more outputs than its tokenizer has tokens.
        piece = self._tokenizer.convert_ids_to_tokens(token) if token < self._size else None
        if piece is None or isinstance(piece, bytes):
            return piece or b""
        if self._byte_level and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        before, after = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._anchor, [*self._anchor, token])
        )
        return str(after[len(before) :]).encode()


class _Texts(dict[int, str]):
    """Each token's text on its own. Results share these strings."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes

    def __missing__(self, token: int) -> str:
        self[token] = text = self._token_bytes[token].decode(errors="replace")
        return text


class Speller:
    """Decodes one text token by token. A character comes out with its last byte."""

    __slots__ = ("_begun", "_texts", "_token_bytes")

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes, self._texts = token_bytes, token_bytes.texts
        self._begun = b""

    def add(self, token: int) -> str:
        text = self._texts[token]
        if self._begun or "\ufffd" in text:
            data = self._begun + self._token_bytes[token]
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._begun = data[used:]
        return text

    def flush(self) -> str:
        return self._begun.decode(errors="replace")

    def alone(self, tokens: Iterable[int]) -> list[str]:
        return list(map(self._texts.__getitem__, tokens))
