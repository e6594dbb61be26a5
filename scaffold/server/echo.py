"""`echo`: the prompt comes back before its completion, with its own log-probabilities."""

from typing import Any, NamedTuple

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.controller import AnyController, Steps, run
from scaffold.core.contracts.tasks import GenerationTask, ScoreTask
from scaffold.core.contracts.tokens import Token

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class Echoed(NamedTuple):
    """The prompt's text and tokens, and the method's output unless `max_tokens` was 0."""

    text: str
    tokens: list[Token]
    has_output: bool
    output: Any = None


def echoing(method: AnyController, prompt: str | list[int], **fields: Any) -> Steps[Echoed]:
    """The prompt is scored first, so that the method finds it in the prefix cache."""
    alternatives = fields.get("logprobs")
    if not isinstance(prompt, str):
        tokens = yield from _score(prompt, alternatives)
        text = "".join(token.text for token in tokens)
    elif alternatives is None:
        text, tokens = prompt, []
    else:
        ids = yield from _token_ids(prompt)
        text, tokens = prompt, _as_sent(prompt, (yield from _score(ids, alternatives)))
    if fields.get("max_tokens") == 0:
        return Echoed(text, tokens, has_output=False)
    return Echoed(text, tokens, has_output=True, output=(yield from method(prompt, **fields)))


def _token_ids(prompt: str) -> Steps[list[int]]:
    """Only the worker has the tokenizer, and it tells the ids with a generation."""
    generation = yield from run(GenerationTask(prompt=prompt, raw=True, max_tokens=1))
    if generation.prompt_token_ids is None:
        raise ConfigError(
            "This model does not tell how it splits a text into tokens, which echo with logprobs "
            "needs. Send the prompt as token ids."
        )
    return generation.prompt_token_ids


def _score(ids: list[int], alternatives: int | None) -> Steps[list[Token]]:
    """The first token has no log-probability, since nothing comes before it.

    A score gives the texts of its continuation only. So a second, short score spells the opening
    tokens, among which a character may be split.
    """
    first = ids[:1]
    tasks = [ScoreTask(prompt=first, continuation=ids[: 2 * _LONGEST_CHARACTER])]
    if len(ids) > 1:
        tasks.append(ScoreTask(prompt=first, continuation=ids[1:], logprobs=alternatives))
    opening, *rest = yield tasks
    tokens = [Token(text="", id=ids[0]), *(token for score in rest for token in score.logprobs)]
    for place, spelled in enumerate(opening.logprobs[:_LONGEST_CHARACTER]):
        tokens[place] = tokens[place].model_copy(update={"text": spelled.text})
    return tokens


def _as_sent(prompt: str, tokens: list[Token]) -> list[Token]:
    """The tokens, less the text that the tokenizer put before the prompt, such as a BOS."""
    spelled = "".join(token.text for token in tokens)
    extra = len(spelled) - len(prompt) if spelled.endswith(prompt) else 0
    kept = []
    for token in tokens:
        kept.append(token.model_copy(update={"text": token.text[extra:]}) if extra else token)
        extra = max(0, extra - len(token.text))
    return kept
