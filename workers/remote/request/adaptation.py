"""Changes a request that a model refuses, as far as that leaves what the user asked for intact.

A change translates a field, or leaves out one that is ours: a task's `optional` fields, and what
the worker adds by itself. Any other field stays, and its refusal is the task's error.

A refusal is only text, and may name a field for another reason. So a change is a trial until the
server takes the changed request. Only then is it announced, and kept for later tasks of its kind.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.workers.remote.connection import NOT_FOUND_HINT, Json
from scaffold.workers.remote.errors import Refused
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.request.body import given_options, is_raw, takes
from scaffold.workers.remote.request.room import explain

logger = logging.getLogger("scaffold")

# A key is a field to leave out, or one of `_TRANSLATIONS`. Only a limit has a number that counts.
Changes = Mapping[str, int]

_TRANSLATIONS = {
    "to_responses": "refuses this on the chat route, so the worker uses the Responses API",
    "to_other_limit": "takes max_tokens under another name, which the worker now sends",
    "to_json_mode": "takes no json_schema, so the worker asks for JSON that fits it, and checks",
    "least_tokens": "takes no max_tokens below {}, so the worker ends a shorter reply itself",
    "most_tokens": "writes at most {} tokens, so the worker asks for no more",
}
_LOSSES = {
    "temperature": " It samples at its own temperature, so nothing that it writes is greedy.",
    "seed": " A rerun will give other samples.",
    "max_tokens": " The worker counts the chunks of a reply, and ends it at the limit.",
    "stop": " The worker ends a reply at a stop string itself.",
}
_SPELLINGS = {
    "logprobs": r"(top_)?logprobs?|log.probabilities",
    "json_schema": r"json.schema|response.?format|text\.format",
    "max_tokens": r"max_(completion_|output_)?tokens",
    "reasoning_effort": r"reasoning.?effort",
    "seed": r"(random_)?seed",
    "stop": r"stop(_?sequences)?",
    "include": r"include|encrypted content",
    "thinking_parts": r"thinking",
}
_UNSUPPORTED = re.compile(
    r"unsupported|not support|unavailable|unrecogni[sz]ed|not permitted|not allowed|unexpected"
    r"|unknown (name|field|parameter|argument)|deprecated"
)
# OpenAI's words, and Azure's.
_USE_RESPONSES = re.compile(r"v1/responses|responses api|chatcompletion operation does not work")
# OpenRouter's, which name no field.
_NO_PROVIDER = "can handle the requested parameters"
_LEAST = re.compile(r"below minimum.*>= (\d+)")
# DeepSeek's, Groq's and Anthropic's.
_MOST = re.compile(
    r"max_(?:completion_)?tokens(?: is \[1, |`? must be less than or equal to `?|: \d+ > )(\d+)"
)


@dataclass(frozen=True)
class Trial:
    """A task and a profile, as the changes leave them."""

    task: GenerationTask
    profile: Profile
    changes: Changes
    left_out: tuple[str, ...]


class Adaptation:
    """What one worker has learnt of its model. `api` is the user's choice of route, if any."""

    def __init__(self, model: str, profile: Profile, api: str | None) -> None:
        self._model = model
        self._profile = profile
        self._may_switch = api is None
        is_listed = profile.responses_only and re.search(profile.responses_only, model)
        self._uses_responses = api == "responses" or (api is None and bool(is_listed))
        self._learnt: dict[object, Changes] = {}
        self._said: set[str] = set()

    def first(self, task: GenerationTask) -> Trial:
        return self._trial(task, self._learnt.get(_kind(task), {}))

    def after(self, task: GenerationTask, trial: Trial, body: Json, error: WorkerError) -> Trial:
        """The next trial after a refusal. Raises the error if no change could help."""
        reason = str(error).partition(" answered ")[2].lower()
        for changes in self._remedies(task, trial, body, reason):
            if changes != trial.changes:
                return self._trial(task, changes)
        given = given_options(trial.task)
        if _NO_PROVIDER in reason:
            needed = [name for name in given if name not in (task.optional or ())]
        else:
            needed = [
                name for name in given if _names(reason, name) and _UNSUPPORTED.search(reason)
            ]
        if needed:
            raise Refused(
                f"{str(error).removesuffix(NOT_FOUND_HINT).rstrip('. ')}. "
                f"The task sets {' and '.join(needed)}. "
                "Change or remove what the model refuses, or use another model."
            ) from None
        raise explain(task, body, error) from None

    def keep(self, task: GenerationTask, trial: Trial) -> None:
        """The server has taken the trial's request."""
        if trial.changes:
            self._learnt[_kind(task)] = {**self._learnt.get(_kind(task), {}), **trial.changes}
        for name, number in trial.changes.items():
            if name in _TRANSLATIONS:
                self._say(name, f"{_TRANSLATIONS[name].format(number)}.")
            else:
                self.note_loss(name)
        for name in trial.left_out:
            self.note_loss(name)
        for name, when in trial.profile.doubtful.items():
            if getattr(trial.task, name) is not None:
                self._say(f"doubt {name}", f"may ignore {name}, {when}.")

    def note_loss(self, name: str) -> None:
        self._say(
            name, f"does not take {name}, so the worker leaves it out.{_LOSSES.get(name, '')}"
        )

    def _say(self, subject: str, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            logger.warning("The server of %s %s", self._model, text)

    def _trial(self, task: GenerationTask, changes: Changes) -> Trial:
        profile = self._profile
        if (self._uses_responses or "to_responses" in changes) and _is_chat(task):
            profile = profile.on_responses()
        if changes:
            profile = _changed(profile, changes)
        given = given_options(task) if task.optional else {}
        left_out = {
            name: None
            for name in task.optional or ()
            if name in given and (name in changes or not takes(profile, name, given[name]))
        }
        task = task.model_copy(update=left_out) if left_out else task
        return Trial(task, profile, changes, tuple(left_out))

    def _remedies(
        self, task: GenerationTask, trial: Trial, body: Json, reason: str
    ) -> Iterator[Changes]:
        """The changes that the reason suggests. Those that lose nothing come first."""
        profile, made = trial.profile, dict(trial.changes)
        is_unsupported = bool(_UNSUPPORTED.search(reason))
        is_on_chat = _is_chat(task) and profile.api == "chat"
        if self._may_switch and is_on_chat and _USE_RESPONSES.search(reason):
            yield {"to_responses": 1}
        if profile.fields.get("max_tokens") in body and _names(reason, "max_tokens"):
            if (found := _LEAST.search(reason)) and "least_tokens" not in made:
                yield made | {"least_tokens": int(found[1])}
            elif (found := _MOST.search(reason)) and "most_tokens" not in made:
                yield made | {"most_tokens": int(found[1])}
            elif is_unsupported:
                if profile.api == "chat" and "messages" in body:
                    yield made | {"to_other_limit": 1}
                yield made | {"max_tokens": 1}
        if (
            task.json_schema is not None
            and is_unsupported
            and _names(reason, "json_schema")
            and "invalid schema" not in reason
        ):
            yield made | {"to_json_mode": 1}
        optional = [name for name in given_options(task) if name in (task.optional or ())]
        for name in (*_additions(task, profile, body), *optional):
            if _names(reason, name) or _names(reason, profile.turn_fields.get(name, name)):
                yield made | {name: 1}
        if _NO_PROVIDER in reason:
            yield from _next_guess(made, ["stop"] * bool(task.stop) + optional)


def _kind(task: GenerationTask) -> object:
    """What a model refuses may depend on these. Some take a temperature unless they think."""
    return _is_chat(task), bool(task.tools), task.reasoning_effort


def _is_chat(task: GenerationTask) -> bool:
    return not task.prefix and not is_raw(task)


def _names(reason: str, name: str) -> bool:
    spelling = _SPELLINGS.get(name) or name.replace("_", "_?")
    return bool(re.search(rf"\b({spelling})\b", reason))


def _additions(task: GenerationTask, profile: Profile, body: Json) -> list[str]:
    """What the worker has put into the request, and can do without."""
    in_chat = {
        name
        for turn in (task.messages if "messages" in body else ())
        for part in (turn, *(turn.get("tool_calls") or ()))
        for name in part
    }
    # Without the first, OpenRouter would ignore fields. Without the second, OpenAI keeps the chat.
    ours = [name for name in (*profile.always, "stop") if name not in ("provider", "store")]
    ours = [name for name in (*ours, "stream") if body.get(name) is not None]
    ours += [name for name in profile.turn_fields if name in in_chat]
    return [name for name in ours if name not in (task.extra_body or {})]


def _next_guess(made: dict[str, int], suspects: list[str]) -> Iterator[Changes]:
    """Leave out each suspect in turn, then each two and so on, to lose as few as possible."""
    sets = [set(each) for size in range(len(suspects) + 1) for each in combinations(suspects, size)]
    others = {name: number for name, number in made.items() if name not in suspects}
    for guess in sets[sets.index(made.keys() & set(suspects)) + 1 :]:
        yield others | dict.fromkeys(guess, 1)


def _changed(profile: Profile, changes: Changes) -> Profile:
    fields = dict(profile.fields)
    if "to_other_limit" in changes and profile.api == "chat":
        is_old = fields["max_tokens"] == "max_tokens"
        fields["max_tokens"] = "max_completion_tokens" if is_old else "max_tokens"
    if "max_tokens" in changes:
        del fields["max_tokens"]
    always = {name: value for name, value in profile.always.items() if name not in changes}
    return replace(
        profile,
        fields=fields,
        always=always | ({"stream": False} if "stream" in changes else {}),
        json_mode=profile.json_mode or "to_json_mode" in changes,
        max_stops=0 if "stop" in changes else profile.max_stops,
        may_ignore_limit="to_other_limit" in changes,
        least_tokens=changes.get("least_tokens", profile.least_tokens),
        most_tokens=changes.get("most_tokens", profile.most_tokens),
        turn_fields={name: own for name, own in profile.turn_fields.items() if name not in changes},
    )
