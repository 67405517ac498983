"""The errors that the running servers gave, with their statuses and fields."""

from collections.abc import Iterator

import httpx

from ..admin import Admin
from ..agent import code, error_of
from .fields import fields


def of_gateway(answers: list[httpx.Response]) -> Iterator[str]:
    for answer in answers:
        error = error_of(answer)
        if error is None:
            continue
        form = "JSON-RPC" if "jsonrpc" in answer.json() else "REST"
        name = f"gateway error {code(answer)} in {form}"
        yield f"{name} has status {answer.status_code}"
        if form == "JSON-RPC":
            yield f"{name} has number {error['code']}"
        yield from (f"{name} has {field}" for field in fields(answer.json()))
        for header in ("x-trace-id", "x-should-retry"):
            if header in answer.headers:
                yield f"{name} has the header {header}"


def of_admin_api(admin: Admin, viewer_token: str) -> Iterator[str]:
    answers = [
        admin.attempt("GET", "sessions?limit=0"),
        Admin(admin.url, "wrong").attempt("GET", "sessions"),
        Admin(admin.url, viewer_token).attempt("GET", "tokens"),
        admin.attempt("GET", "workspaces/missing"),
        admin.attempt("DELETE", "sessions"),
        admin.attempt("POST", "workspaces", {"id": "acme"}),
    ]
    for answer in answers:
        name = f"admin error {code(answer)}"
        yield f"{name} has status {answer.status_code}"
        yield from (f"{name} has {field}" for field in fields(answer.json()))
