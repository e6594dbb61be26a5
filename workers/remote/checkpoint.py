"""What a server's list of models shows of the weights behind a name."""

from typing import Any

# Only what stays the same over a restart. `created`, `permission` and the context size do not.
_FIELDS = ("root", "parent", "digest")
_META = ("n_params", "size", "n_vocab", "n_embd", "n_ctx_train")  # llama.cpp's


def checkpoint_in(listing: Any, model: str) -> str:
    """Such as "root=/models/step-400". Empty if the list shows nothing of the kind."""
    data = listing.get("data") if isinstance(listing, dict) else None
    cards = [card for card in data if isinstance(card, dict)] if isinstance(data, list) else []
    named = [card for card in cards if card.get("id") == model]
    if not named and len(cards) != 1:
        return ""
    card = (named or cards)[0]  # A server with one model may answer to any name.
    facts = {name: card.get(name) for name in (_FIELDS if named else ("id", *_FIELDS))}
    if isinstance(meta := card.get("meta"), dict):
        facts |= {name: meta.get(name) for name in _META}
    return ", ".join(f"{name}={str(value).rstrip('/')}" for name, value in facts.items() if value)
