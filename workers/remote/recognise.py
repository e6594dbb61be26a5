"""Tells the kind of a self-hosted server from what it shows of itself."""

import re
from typing import Any

from scaffold.core.base.errors import WorkerError
from scaffold.workers.remote.connection import Connection
from scaffold.workers.remote.errors import Transient
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.profiles import PROFILES

_OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "library": "ollama",
    "scaffold": "scaffold",
}


async def recognise(connection: Connection) -> Profile:
    try:
        listing = await connection.fetch("/models")
    except WorkerError as error:
        if isinstance(error, Transient) and error.status != 500:
            raise
        listing = None  # It keeps no list, or not for this key.
    profile = profile_by_models(listing)
    if profile.name != "generic":
        return profile
    try:
        return _by_routes(await connection.fetch(connection.beside_api("openapi.json")))
    except WorkerError as error:
        if isinstance(error, Transient) and error.status is None:
            raise
        return profile  # A gateway answers in any way for a route that it does not have.


def profile_by_models(listing: Any) -> Profile:
    """The profile of the server that gave this answer to `GET /models`."""
    models = listing.get("data") if isinstance(listing, dict) else None
    for model in models if isinstance(models, list) else ():
        if not isinstance(model, dict):
            continue
        owner = str(model.get("owned_by"))
        if name := _OWNERS.get(owner):
            return PROFILES[name]
        if re.search(rf"(^|/){re.escape(owner)}/[^/]+:[^/]+$", str(model.get("id"))):
            return PROFILES["ollama"]  # A model from outside its library: owner/name:tag.
        if model.get("status") in ({"value": "loaded"}, {"value": "unloaded"}):
            return PROFILES["transformers"]
    return PROFILES["generic"]


def _by_routes(description: Any) -> Profile:
    """The same for `GET /openapi.json`, which alone gives an older `transformers serve` away."""
    routes = description.get("paths") if isinstance(description, dict) else None
    is_transformers = isinstance(routes, dict) and routes.keys() >= {"/load_model", "/reset"}
    return PROFILES["transformers" if is_transformers else "generic"]
