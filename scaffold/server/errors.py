"""Failures, in the shape that OpenAI's clients read."""

import re
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from scaffold.core.base.errors import (
    BudgetExceeded,
    ConfigError,
    CostLimitReached,
    RequestCancelled,
    ScaffoldError,
    describe,
)
from scaffold.server.wire import dump

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_NO_QUOTA = "insufficient_quota"
_LEADING_ADDRESS = re.compile(r"^https?://\S+ ")
_LONGEST_MESSAGE = 1000  # A message may quote the request.


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self._headers = _HEADERS.get(status)
        if code == _NO_QUOTA:  # Waiting does not help, and this header tells OpenAI's clients so.
            kind, self._headers = code, {"X-Should-Retry": "false"}
        error = {"message": message[:_LONGEST_MESSAGE], "type": kind, "param": param, "code": code}
        self.body: dict[str, Any] = {"error": error}

    def response(self) -> Response:
        return Response(dump(self.body), self.status, self._headers, "application/json")


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case ConfigError() | BudgetExceeded():
            return ApiError(400, _LEADING_ADDRESS.sub("The model's server ", describe(error)))
        case CostLimitReached():
            message = "The server has spent its --max-cost. Its operator must restart it."
            return ApiError(429, message, code=_NO_QUOTA)
        case TimeoutError():
            return ApiError(504, describe(error), code="timeout")
        case RequestCancelled():
            return ApiError(503, "The server is shutting down. Send the request again.")
        case ScaffoldError():  # A host's message may name the operator's account or address.
            return ApiError(500, "The model failed. The server's log says more.")
    # What the operator's own code says is not for clients.
    return ApiError(500, f"The method raised {type(error).__name__}. The server's log says more.")


def invalid(error: ValidationError) -> ApiError:
    place = error.errors()[0]["loc"]
    message = describe(error).replace("Extra inputs are not permitted", "this is not supported")
    return ApiError(400, message, param=str(place[0]) if place else None)
