"""A stand-in for OpenAI and Anthropic that echoes the last user text, always with the same usage.

A `test` member in the body steers the answer:
  reversed text in place of the echo, spelt backwards so that no content rule sees it in the request
  piece    characters per stream delta
  gate     wait for POST /release: after a stream's first text delta, or else before answering
  cut      end a stream cleanly after its first text delta
  status   fail with this status
  toolUse  add a call to `lookup` with this id
GET /requests lists the requests so far; `left` marks those whose caller did not stay to the end.
"""

import argparse
import asyncio
import base64
import itertools
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

Json = dict[str, Any]

MODELS = ["gpt-test", "gpt-unpriced", "claude-test", "other-model"]
INPUT, CACHED, OUTPUT = 1000, 200, 500
CREATED = 1_700_000_000
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}

requests: list[Json] = []
released = asyncio.Event()


def last_user_text(body: Json) -> str:
    items = body.get("messages") or body.get("input") or []
    if isinstance(items, str):
        return items
    for item in reversed(items):
        if isinstance(item, dict) and item.get("role") == "user":
            content = item.get("content") or ""
            if isinstance(content, str):
                return content
            if texts := [part["text"] for part in content if "text" in part]:
                return "".join(texts)
    return ""


class Call:
    """What one request asks for."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = body.get("model")
        self.test = body.get("test") or {}
        self.text = self.test.get("reversed", "")[::-1] or "echo: " + last_user_text(body)
        self.tool_id = self.test.get("toolUse")
        self.arguments = json.dumps({"q": self.text}, ensure_ascii=False)

    def pieces(self, text: str) -> list[str]:
        size = self.test.get("piece", 4)
        return [text[start : start + size] for start in range(0, len(text) or 1, size)]


def chat(call: Call) -> Json:
    message: Json = {"role": "assistant", "content": call.text, "refusal": None}
    if call.tool_id:
        function = {"name": "lookup", "arguments": call.arguments}
        message["tool_calls"] = [{"id": call.tool_id, "type": "function", "function": function}]
    finish = "tool_calls" if call.tool_id else "stop"
    return {
        "id": "chatcmpl-test",
        "object": "chat.completion",
        "created": CREATED,
        "model": call.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": INPUT,
            "completion_tokens": OUTPUT,
            "total_tokens": INPUT + OUTPUT,
            "prompt_tokens_details": {"cached_tokens": CACHED},
            "completion_tokens_details": {"reasoning_tokens": 0},
        },
    }


def chat_events(call: Call) -> Iterator[Json]:
    whole = chat(call)
    base: Json = whole | {"object": "chat.completion.chunk", "choices": [], "usage": None}
    if not (call.body.get("stream_options") or {}).get("include_usage"):
        del base["usage"]

    def chunk(finish: str | None = None, **delta: object) -> Json:
        return base | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]}

    yield chunk(role="assistant", content="", refusal=None)
    for piece in call.pieces(call.text):
        yield chunk(content=piece)
    if call.tool_id:
        function = {"name": "lookup", "arguments": ""}
        yield chunk(tool_calls=[{"index": 0, "id": call.tool_id, "type": "function", "function": function}])
        for piece in call.pieces(call.arguments):
            yield chunk(tool_calls=[{"index": 0, "function": {"arguments": piece}}])
    yield chunk(whole["choices"][0]["finish_reason"])
    if "usage" in base:
        yield base | {"usage": whole["usage"]}


def responses(call: Call) -> Json:
    part: dict[str, object] = {"type": "output_text", "text": call.text, "annotations": [], "logprobs": []}
    output: list[Json] = [{"type": "message", "id": "msg_test", "role": "assistant", "content": [part]}]
    if call.tool_id:
        function = {"call_id": call.tool_id, "name": "lookup", "arguments": call.arguments}
        output.append({"type": "function_call", "id": "fc_test", **function})
    return {
        "id": "resp_test",
        "object": "response",
        "created_at": CREATED,
        "model": call.model,
        "status": "completed",
        "error": None,
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": INPUT,
            "output_tokens": OUTPUT,
            "total_tokens": INPUT + OUTPUT,
            "input_tokens_details": {"cached_tokens": CACHED, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def responses_events(call: Call) -> Iterator[Json]:
    whole = responses(call)
    numbers = itertools.count()

    def event(kind: str, **members: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **members}

    begun = {"status": "in_progress"}
    for kind in ("created", "in_progress"):
        yield event(kind, response=whole | begun | {"output": [], "usage": None})
    for index, item in enumerate(whole["output"]):
        at = {"item_id": item["id"], "output_index": index}
        if item["type"] == "message":
            part, at["content_index"] = item["content"][0], 0
            yield event("output_item.added", output_index=index, item=item | begun | {"content": []})
            yield event("content_part.added", **at, part=part | {"text": ""})
            for piece in call.pieces(call.text):
                yield event("output_text.delta", **at, delta=piece, logprobs=[])
            yield event("output_text.done", **at, text=call.text, logprobs=[])
            yield event("content_part.done", **at, part=part)
        else:
            yield event("output_item.added", output_index=index, item=item | begun | {"arguments": ""})
            for piece in call.pieces(call.arguments):
                yield event("function_call_arguments.delta", **at, delta=piece)
            yield event("function_call_arguments.done", **at, arguments=call.arguments)
        yield event("output_item.done", output_index=index, item=item)
    yield event("completed", response=whole)


def messages(call: Call) -> Json:
    content: list[Json] = [{"type": "text", "text": call.text}]
    if call.tool_id:
        content.append({"type": "tool_use", "id": call.tool_id, "name": "lookup", "input": {"q": call.text}})
    return {
        "id": "msg_test",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": content,
        "stop_reason": "tool_use" if call.tool_id else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": INPUT - CACHED,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": CACHED,
            "output_tokens": OUTPUT,
        },
    }


def messages_events(call: Call) -> Iterator[Json]:
    whole = messages(call)
    begun = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": whole | begun}
    yield {"type": "ping"}
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in call.pieces(call.text)]
        else:
            empty = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in call.pieces(call.arguments)]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT}}
    yield {"type": "message_stop"}


def embeddings(call: Call) -> Json:
    vector = [0.25, -0.5, 0.75]
    packed = base64.b64encode(struct.pack("<3f", *vector)).decode()
    embedding = packed if call.body.get("encoding_format") == "base64" else vector
    return {
        "object": "list",
        "model": call.model,
        "data": [{"object": "embedding", "index": 0, "embedding": embedding}],
        "usage": {"prompt_tokens": INPUT, "total_tokens": INPUT},
    }


def models(anthropic: bool) -> Json:
    if not anthropic:
        data = [{"id": name, "object": "model", "created": CREATED, "owned_by": "test"} for name in MODELS]
        return {"object": "list", "data": data}
    shared = {"type": "model", "created_at": "2023-11-14T22:13:20Z", "lifecycle": "active"}
    data = [{"id": name, "display_name": name, **shared} for name in MODELS]
    return {"data": data, "has_more": False, "first_id": MODELS[0], "last_id": MODELS[-1]}


def failure(status: int, anthropic: bool) -> Response:
    kind = ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": f"the provider answered {status}"}
    body: Json = {"error": error | {"param": None, "code": None}}
    if anthropic:
        body = {"type": "error", "error": error, "request_id": "req_test"}
    return JSONResponse(body, status, {"retry-after": "7"})


BODIES: dict[str, Callable[[Call], Json]] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/embeddings": embeddings,
    "/v1/messages": messages,
    "/v1/messages/count_tokens": lambda _: {"input_tokens": INPUT},
}
STREAMS = {
    "/v1/chat/completions": chat_events,
    "/v1/responses": responses_events,
    "/v1/messages": messages_events,
}


def is_text_delta(event: Json) -> bool:
    if "choices" in event:
        return any(list(choice["delta"]) == ["content"] for choice in event["choices"])
    return event["type"] in ("response.output_text.delta", "content_block_delta")


async def stream(call: Call, path: str, send: Send) -> None:
    async def write(text: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for event in STREAMS[path](call):
        name = f"event: {event['type']}\n" if "type" in event else ""
        await write(f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n")
        if is_text_delta(event):
            if call.test.get("gate"):
                await released.wait()
            if call.test.get("cut"):
                return await write("", more=False)
    await write("data: [DONE]\n\n" if path == "/v1/chat/completions" else "", more=False)


async def answer(request: Request, call: Call, send: Send) -> None:
    path, status = request.url.path, call.test.get("status")
    if call.body.get("stream") and path in STREAMS and not status:
        return await stream(call, path, send)
    if call.test.get("gate"):
        await released.wait()
    if status:
        response = failure(status, path.startswith("/v1/messages"))
    elif path == "/v1/models":
        response = JSONResponse(models("anthropic-version" in request.headers))
    elif path in BODIES:
        response = JSONResponse(BODIES[path](call))
    else:
        response = failure(404, "anthropic-version" in request.headers)
    await response(request.scope, request.receive, send)


class Api:
    """Plain ASGI, so that a disconnect is noticed while nothing is being written."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = json.loads(await request.body() or "null")
        # Repeats are joined, so that a second credential cannot hide behind the first.
        headers = {name: ", ".join(request.headers.getlist(name)) for name in request.headers}
        url = request.url
        record = {"path": url.path, "query": url.query, "headers": headers, "body": body, "left": False}
        requests.append(record)
        answering = asyncio.create_task(answer(request, Call(body or {}), send))
        disconnect = asyncio.ensure_future(receive())
        await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
        disconnect.cancel()
        if answering.cancel():
            record["left"] = True
        else:
            answering.result()


async def release(_: Request) -> Response:
    released.set()
    return JSONResponse({})


async def list_requests(_: Request) -> Response:
    return JSONResponse({"items": requests})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
routes = [
    Route("/v1/{rest:path}", Api()),
    Route("/release", release, methods=["POST"]),
    Route("/requests", list_requests),
]
uvicorn.run(
    Starlette(routes=routes),
    host="127.0.0.1",
    port=parser.parse_args().port,
    log_level="warning",
    headers=[("x-ratelimit-remaining-requests", "41"), ("x-request-id", "req_test")],
)
