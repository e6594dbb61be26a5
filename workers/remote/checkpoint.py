"""What a server's list of models shows of the weights behind a name."""

from contextlib import suppress
from typing import Any

from scaffold.workers.remote.connection import Connection
from scaffold.workers.remote.errors import NotFound
from scaffold.workers.remote.recognise import profile_by_models

# Only what stays the same over a restart. `created`, `permission` and the context size do not.
_FIELDS = ("root", "parent", "digest")
_META = ("n_params", "size", "n_vocab", "n_embd", "n_ctx_train")  # llama.cpp's


async def checkpoint_of(model: str, connection: Connection, server: str | None) -> str:
    """Such as "root=/models/step-400". Empty if the server shows nothing of the kind."""
    listing = await connection.fetch("/models")
    if (server or profile_by_models(listing).name) == "ollama":
        with suppress(NotFound):  # A gateway may pass on OpenAI's routes alone.
            return _in_tags(await connection.fetch(connection.beside_api("api/tags")), model)
    return _in_listing(listing, model)


def _in_tags(tags: Any, model: str) -> str:
    """Ollama's digest covers the weights, the template and the parameters of a Modelfile."""
    name = model.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    for card in _cards(tags, "models"):
        if str(card.get("name")).lower() in (name, f"{name}:latest") and card.get("digest"):
            return f"digest={card['digest']}"
    return ""


def _cards(reply: Any, field: str) -> list[dict[str, Any]]:
    cards = reply.get(field) if isinstance(reply, dict) else None
    return [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []


def _in_listing(listing: Any, model: str) -> str:
    cards = _cards(listing, "data")
    named = [card for card in cards if card.get("id") == model]
    if not named and len(cards) != 1:
        return ""
    card = (named or cards)[0]  # A server with one model may answer to any name.
    facts = {name: card.get(name) for name in (_FIELDS if named else ("id", *_FIELDS))}
    if isinstance(meta := card.get("meta"), dict):
        facts |= {name: meta.get(name) for name in _META}
    return ", ".join(f"{name}={str(value).rstrip('/')}" for name, value in facts.items() if value)
