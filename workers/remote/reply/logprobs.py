"""Log-probabilities, from each server's own form of them."""

from scaffold.core.base.surrogates import mend
from scaffold.core.contracts.tokens import Token, TokenArray
from scaffold.workers.remote.connection import Json

_SLACK = len("</think>")  # A mark that the client put back may stand before a token's text.


def read_logprobs(choice: Json, alternatives: int) -> list[Token]:
    """Tokens from a list of entries, the parallel lists of `/completions`, or a bare number."""
    logprobs = choice.get("logprobs")
    if isinstance(logprobs, int | float):  # Together's, for the chunk's one token.
        id_ = (choice.get("delta") or {}).get("token_id")
        return [Token(text="", id=id_, logprob=logprobs)]
    if not logprobs:
        return []
    if "tokens" not in logprobs:
        lists = (logprobs.get(name) or () for name in ("reasoning_content", "content", "refusal"))
        return [_token(entry, alternatives) for entries in lists for entry in entries]
    texts = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(texts)
    tokens = []
    for text, logprob, top in zip(texts, logprobs["token_logprobs"], tops, strict=True):
        ranked = sorted((top or {}).items(), key=lambda item: -item[1])[:alternatives]
        others = TokenArray.from_rows([(mend(other), None, value) for other, value in ranked])
        tokens.append(Token(text=mend(text), logprob=logprob, top_logprobs=others))
    return tokens


def share_out(text: str, tokens: list[Token]) -> list[Token]:
    """The tokens, with texts that join to `text`. A server's own may spell out bytes or the EOS."""
    shared = []
    for index, token in enumerate(tokens):
        if index == len(tokens) - 1:
            part = text
        else:
            at = text.find(token.text, 0, len(token.text) + _SLACK)
            part = text[: at + len(token.text)] if at >= 0 else ""
        text = text[len(part) :]
        shared.append(token if part == token.text else token.model_copy(update={"text": part}))
    return shared


def _token(entry: Json, alternatives: int) -> Token:
    tops = (entry.get("top_logprobs") or ())[:alternatives]
    others = TokenArray.from_rows(
        [(mend(top["token"]), top.get("id"), top["logprob"]) for top in tops]
    )
    return Token(
        text=mend(entry["token"]), id=entry.get("id"), logprob=entry["logprob"], top_logprobs=others
    )
