"""OpenAI's Chat Completions API."""

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from .dialect import CREATED, INPUT_TOKENS, OUTPUT_TOKENS, Json, new_id, pieces, require
from .script import Answer, Call, CustomCall, Part, Text, Thinking


class Chat:
    def check(self, request: Json) -> None:
        require(request["messages"], "`messages` must be non-empty")
        waiting: list[str] = []
        for message in request["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a `tool` message has no call before it")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, f"tool calls were found without `tool` messages after: {waiting}")
            calls = message.get("tool_calls")
            require(calls != [], "`tool_calls` must be non-empty")
            require(calls or message.get("content") not in (None, []), "`content` must be non-empty")
            waiting = [call["id"] for call in calls or []]
        require(not waiting, f"tool calls were found without `tool` messages after: {waiting}")

    def whole(self, request: Json, choices: Sequence[Answer]) -> Json:
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": CREATED,
            "model": request["model"],
            "choices": [choice(index, answer) for index, answer in enumerate(choices)],
            "usage": {
                "prompt_tokens": INPUT_TOKENS,
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }

    def stream(self, request: Json, whole: Json) -> Iterator[bytes]:
        def event(**fields: object) -> bytes:
            return f"data: {json.dumps(head | fields)}\n\n".encode()

        head = {name: whole[name] for name in ("id", "created", "model")}
        head["object"] = "chat.completion.chunk"
        # The choices take turns, as they do at OpenAI.
        for steps in zip_longest(*map(steps_of, whole["choices"])):
            yield from (event(choices=[step]) for step in steps if step)
        if (request.get("stream_options") or {}).get("include_usage"):
            yield event(choices=[], usage=whole["usage"])
        yield b"data: [DONE]\n\n"


def choice(index: int, answer: Answer) -> Json:
    text = "".join(part.text for part in answer if isinstance(part, Text))
    calls = [tool_call(part) for part in answer if not isinstance(part, Text | Thinking)]
    message: Json = {"role": "assistant", "content": text or None, "refusal": None}
    if calls:
        message["tool_calls"] = calls
    return {"index": index, "message": message, "finish_reason": "tool_calls" if calls else "stop"}


def tool_call(part: Part) -> Json:
    match part:
        case Call(name):
            kind, call = "function", {"name": name, "arguments": part.arguments_text}
        case CustomCall(name, text):
            kind, call = "custom", {"name": name, "input": text}
        case _:
            raise TypeError(f"Chat has no {part}")
    return {"id": new_id("call_"), "type": kind, kind: call}


def steps_of(choice: Json) -> Iterator[Json]:
    def step(finish_reason: str | None = None, **delta: object) -> Json:
        return {"index": choice["index"], "delta": delta, "finish_reason": finish_reason}

    message = choice["message"]
    yield step(role="assistant", content="" if message["content"] else None)
    for piece in pieces(message["content"] or ""):
        yield step(content=piece)
    for index, call in enumerate(message.get("tool_calls", [])):
        kind = call["type"]
        field = "arguments" if kind == "function" else "input"
        yield step(tool_calls=[{"index": index, **call, kind: call[kind] | {field: ""}}])
        for piece in pieces(call[kind][field]):
            yield step(tool_calls=[{"index": index, kind: {field: piece}}])
    yield step(choice["finish_reason"])
