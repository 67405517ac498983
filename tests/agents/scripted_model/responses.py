"""OpenAI's Responses API."""

from collections.abc import Iterator, Sequence

from .dialect import CREATED, INPUT_TOKENS, OUTPUT_TOKENS, Json, named_event, new_id, pieces
from .responses_store import ID_PREFIXES, Store, conversation_of
from .script import Answer, Call, CustomCall, Part, ShellCall, Text, Thinking, WebSearch

# An event's type after `response.`, and its fields.
Event = tuple[str, Json]


class Responses:
    def __init__(self) -> None:
        self.store = Store()

    def check(self, request: Json) -> None:
        self.store.check(request)

    def whole(self, request: Json, choices: Sequence[Answer]) -> Json:
        [answer] = choices
        output = [item_of(part) for part in answer]
        if "reasoning.encrypted_content" in (request.get("include") or []):
            for item in output:
                if item["type"] == "reasoning":
                    item["encrypted_content"] = self.store.encrypt(item["id"])
        conversation = conversation_of(request)
        response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": CREATED,
            "model": request["model"],
            "status": "completed",
            "error": None,
            "output": output,
            "parallel_tool_calls": True,
            "previous_response_id": request.get("previous_response_id"),
            "conversation": {"id": conversation} if conversation else None,
            "store": request.get("store") is not False,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": INPUT_TOKENS,
                "output_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
        self.store.keep(request, response)
        return response

    def stream(self, request: Json, whole: Json) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(events_of(whole)):
            yield named_event(f"response.{kind}", sequence_number=number, **fields)


def item_of(part: Part) -> Json:
    def item(kind: str, **fields: object) -> Json:
        return {"type": kind, "id": new_id(f"{ID_PREFIXES[kind]}_"), **fields}

    call = {"call_id": new_id("call_"), "status": "completed"}
    match part:
        case Text(text):
            content: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item("message", role="assistant", content=[content], status="completed")
        case Thinking(text):
            return item("reasoning", summary=[{"type": "summary_text", "text": text}])
        case Call(name, _, namespace):
            where = {"namespace": namespace} if namespace else {}
            return item("function_call", name=name, arguments=part.arguments_text, **where, **call)
        case CustomCall(name, text):
            return item("custom_tool_call", name=name, input=text, **call)
        case ShellCall(command):
            return item("shell_call", action={"commands": [command]}, **call)
        case WebSearch(query):
            return item("web_search_call", action={"type": "search", "query": query}, status="completed")


def events_of(response: Json) -> Iterator[Event]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        empty, filling = split(item)
        if "status" in item:
            empty["status"] = "in_progress"
        yield "output_item.added", {"output_index": index, "item": item | empty}
        for kind, fields in filling:
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}


def split(item: Json) -> tuple[Json, list[Event]]:
    """The fields that are empty when an item starts in a stream, and the events that fill them."""

    def text_events(kind: str, field: str, text: str, **place: object) -> list[Event]:
        deltas = [(f"{kind}.delta", {"delta": piece, **place}) for piece in pieces(text)]
        return [*deltas, (f"{kind}.done", {field: text, **place})]

    match item["type"]:
        case "message":
            [part] = item["content"]
            return {"content": []}, [
                ("content_part.added", {"content_index": 0, "part": part | {"text": ""}}),
                *text_events("output_text", "text", part["text"], content_index=0, logprobs=[]),
                ("content_part.done", {"content_index": 0, "part": part}),
            ]
        case "reasoning":
            [part] = item["summary"]
            return {"summary": []}, [
                ("reasoning_summary_part.added", {"summary_index": 0, "part": part | {"text": ""}}),
                *text_events("reasoning_summary_text", "text", part["text"], summary_index=0),
                ("reasoning_summary_part.done", {"summary_index": 0, "part": part}),
            ]
        case "function_call":
            return {"arguments": ""}, text_events("function_call_arguments", "arguments", item["arguments"])
        case "custom_tool_call":
            return {"input": ""}, text_events("custom_tool_call_input", "input", item["input"])
        case "web_search_call":
            return {}, [(f"web_search_call.{step}", {}) for step in ("in_progress", "searching", "completed")]
        case _:
            return {}, []
