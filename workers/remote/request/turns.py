"""Gives each server back what it wants of an assistant's turn, and nothing that it would refuse."""

from scaffold.core.contracts.tasks import Message
from scaffold.workers.remote.profile import Profile

# What `Generation.message` may add to OpenAI's form of a turn, or of a call in it.
TURN_FIELDS = (
    "reasoning_content", "reasoning_details", "extra_content", "thinking_parts", "reasoning_items",
    "phase",
)  # fmt: skip


def chat_for(profile: Profile, chat: list[Message]) -> list[Message]:
    return [_turn(profile, turn) if turn["role"] == "assistant" else turn for turn in chat]


def _turn(profile: Profile, given: Message) -> Message:
    turn = _taken(profile, given)
    if thinking := turn.pop("thinking_parts", None):
        turn.pop("reasoning_content", None)
        content = turn.get("content") or []
        answer = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turn["content"] = [*thinking, *answer]
    if calls := turn.get("tool_calls"):
        first, *rest = (_taken(profile, call) for call in calls)
        # Of parallel calls, Gemini signs only the first.
        turn["tool_calls"] = [{**profile.unsigned_call, **first}, *rest]
    return turn


def _taken(profile: Profile, given: Message) -> Message:
    names = profile.turn_fields
    return {
        names.get(name, name): value
        for name, value in given.items()
        if name in names or name not in TURN_FIELDS
    }
