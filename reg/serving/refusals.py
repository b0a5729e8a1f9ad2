"""Error responses in OpenAI's format."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any, Self

from starlette.responses import JSONResponse

from reg.errors import UpstreamError

LOGGER = "ray.serve"
"""On Ray, this logger writes to the replica's log. Without Ray, it writes to stderr."""
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """An error that is sent to the client with this HTTP status."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry_after: str = ""
    ) -> None:
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self._retry_after = retry_after or ("1" if status in (429, 503) else "")

    @classmethod
    def of_upstream(cls, error: UpstreamError) -> Self:
        """The LLM's refusal of a request stays what it was. One of REG's own key is not the caller's to mend or see."""
        is_callers = 400 <= error.status < 500 and error.status not in (401, 403, 407)
        refusal = cls(
            error.status if is_callers else 504 if error.timed_out else 502, str(error), retry_after=error.retry_after
        )
        body = error.body[0] if isinstance(error.body, list) and error.body else error.body
        if is_callers and isinstance(body, dict):
            refusal.body = body if "error" in body else {"error": body}
        return refusal

    def response(self) -> JSONResponse:
        headers = {"Retry-After": self._retry_after, "WWW-Authenticate": "Bearer" * (self.status == 401)}
        return JSONResponse(self.body, self.status, {name: value for name, value in headers.items() if value})


def invalid(problem: Mapping[str, Any]) -> Refusal:
    """Return the refusal for one of pydantic's errors."""
    param = ".".join(map(str, problem["loc"]))[:200].encode(errors="replace").decode()
    message = problem["msg"].removeprefix("Value error, ").encode(errors="replace").decode()[:500]
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported; leave it out", param, "unsupported_parameter")
    if problem["type"] == "json_invalid" or not (param or problem["type"] == "value_error"):
        return Refusal(400, "the body must be a JSON object, sent as Content-Type: application/json")
    return Refusal(400, f"{param}: {message}" if param else message, param or None)


def log_without_text(error: BaseException) -> str:
    """Log an error's type and stack, but not its message, which may quote a user. Return the text for the client."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(LOGGER).error("A request failed with %s:\n%s", type(error).__name__, stack)
    return "the service failed on this request; its log says where"
