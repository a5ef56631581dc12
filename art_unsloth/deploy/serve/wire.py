"""JSON and errors as OpenAI's clients read them."""

import json
from typing import Any

from starlette.responses import Response


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def json_response(value: Any, status: int = 200) -> Response:
    # As ASCII: a model can write a lone surrogate into a call, which UTF-8 cannot carry.
    return Response(json.dumps(value), status, media_type="application/json")


def event(value: Any) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()
