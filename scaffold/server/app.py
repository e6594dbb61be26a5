"""The routes, and who may use them."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from ipaddress import ip_address
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from scaffold.core.base.errors import ConfigError
from scaffold.server.bodies import Body, ChatBody, CompletionBody
from scaffold.server.errors import ApiError, as_api_error, invalid
from scaffold.server.responses.body import ResponseBody
from scaffold.server.service import Limits, Service


def create_app(service: Service, *, api_key: str | None, local_only: bool) -> FastAPI:
    """With `local_only`, a request must be addressed to this machine."""
    created = int(time.time())

    async def guard(request: Request) -> None:
        if api_key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.encode("latin-1"), api_key.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        if local_only and not is_loopback(request.url.hostname or ""):
            # Or a web page could point its own name at 127.0.0.1, and use the server.
            raise ApiError(403, "Address this server as localhost, or start it with --api-key.")

    async def admit(kind: type[Body | ResponseBody], request: Request) -> Response:
        fields = await _read_json(request, service.limits)
        try:
            return service.admit(kind.model_validate(fields))
        except ValidationError as error:
            raise invalid(error) from None
        except ConfigError as error:
            raise as_api_error(error) from None

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.url.path[:100]}")
        refusal = as_api_error(error)
        service.metrics.refused.labels(refusal.status).inc()
        return refusal.response()

    async def cards(names: Iterable[str]) -> list[dict[str, Any]]:
        digests = await service.digests.now()
        shared = {"object": "model", "created": created, "owned_by": "scaffold"}
        return [{"id": name, **shared, "digest": digests.get(name)} for name in names]

    guarded = APIRouter(dependencies=[Depends(guard)])

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await admit(ChatBody, request)

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await admit(CompletionBody, request)

    @guarded.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await admit(ResponseBody, request)

    @guarded.get("/v1/responses/{id}")
    async def recall(id: str) -> Response:
        return JSONResponse(service.store.response(id))

    @guarded.delete("/v1/responses/{id}")
    async def forget(id: str) -> dict[str, Any]:
        service.store.delete(id)
        return {"id": id, "object": "response.deleted", "deleted": True}

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": await cards(service.methods)}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.find(name)
        return (await cards([name]))[0]

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: refuse, HTTPException: refuse})
    app.include_router(guarded)

    @app.get("/health")
    async def health() -> Response:
        if service.is_healthy:
            return JSONResponse({"status": "ok"})
        return ApiError(503, "The model's engine has stopped. Restart the server.").response()

    return app


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _read_json(request: Request, limits: Limits) -> Any:
    limit, loop = limits.body_bytes, asyncio.get_running_loop()
    # A browser lets any page send the other types, to any address, without asking.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the header Content-Type: application/json.")
    too_large = ApiError(413, f"The body is larger than the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.stall_seconds) as patience:
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise too_large
                patience.reschedule(loop.time() + limits.stall_seconds)
        return from_json(data, allow_inf_nan=False)
    except TimeoutError:
        message = f"No more of the body came for {limits.stall_seconds:g} seconds."
        raise ApiError(408, message) from None
    except ClientDisconnect:
        raise ApiError(400, "The body was cut short.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}.") from None
