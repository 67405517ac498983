"""Responses, through the `openai` SDK."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from openai import OpenAI

from .client import MODEL, SCHEMA, TOOL, Client, Delivery, Heard, HeardCall

# How a request brings back what was said before.
Memory = Literal["items", "encrypted", "references", "previous_response_id", "conversation"]
MEMORIES: list[Memory] = ["items", "encrypted", "references", "previous_response_id", "conversation"]


class ResponsesClient(Client):
    # The API has no word for the difference.
    ENDED = WAITS = "completed"

    def __init__(self, sdk: OpenAI, delivery: Delivery, memory: Memory, conversation: str) -> None:
        super().__init__(delivery)
        self._responses = sdk.responses
        self._memory, self._conversation = memory, conversation
        self._previous: str | None = None
        self._types_by_call: dict[str, str] = {}

    def results(self, calls: Sequence[HeardCall], result: str) -> list[Any]:
        def output_of(call: HeardCall) -> object:
            kind = self._types_by_call[call.id]
            exited = [{"stdout": result, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
            output = exited if kind == "shell_call" else result
            return {"type": f"{kind}_output", "call_id": call.id, "output": output}

        return [output_of(call) for call in calls]

    def send(self, news: list[Any]) -> Heard:
        self.history += news
        response = self._ask(self._input(news))
        output, self._previous = response["output"], response["id"]
        references = [{"type": "item_reference", "id": item["id"]} for item in output]
        self.history += references if self._memory == "references" else output

        calls = [item for item in output if "call_id" in item]
        self._types_by_call |= {call["call_id"]: call["type"] for call in calls}
        return Heard("".join(map(text_of, output)), [heard_call(call) for call in calls], response["status"])

    def _input(self, news: list[Any]) -> dict[str, Any]:
        match self._memory:
            case "items" | "references":
                return {"input": self.history}
            case "encrypted":
                return {"input": self.history, "store": False, "include": ["reasoning.encrypted_content"]}
            case "previous_response_id":
                return {"input": news} | ({"previous_response_id": self._previous} if self._previous else {})
            case "conversation":
                return {"input": news, "conversation": self._conversation}

    def _ask(self, request: dict[str, Any]) -> Any:
        tools = [{"type": "function", "name": TOOL, "parameters": SCHEMA, "strict": False}]
        request |= {"model": MODEL, "tools": tools}
        match self.delivery:
            case "whole":
                return self._responses.create(**request).to_dict()
            case "raw":
                with self._responses.create(stream=True, **request) as events:
                    return self._accumulate(event.to_dict() for event in events)
            case "helper":
                with self._responses.stream(**request) as stream:
                    for event in stream:
                        if event.type == "response.output_text.delta":
                            self.streamed_text += event.delta
                    return stream.get_final_response().to_dict()

    def _accumulate(self, events: Iterable[Any]) -> Any:
        """Fails unless the items are numbered without a gap, and are those that the last event repeats."""
        items: list[Any] = []
        text, last_number = "", -1
        for event in events:
            assert event["sequence_number"] > last_number, event
            last_number = event["sequence_number"]
            if "item_id" in event:
                assert items[event["output_index"]]["id"] == event["item_id"], event
            match event["type"]:
                case "response.output_item.added":
                    assert event["output_index"] == len(items), event
                    items.append(event["item"])
                case "response.output_item.done":
                    assert items[event["output_index"]]["id"] == event["item"]["id"], event
                    items[event["output_index"]] = event["item"]
                case "response.output_text.delta":
                    text += event["delta"]
                    self.streamed_text += event["delta"]
                case "response.completed":
                    assert event["response"]["output"] == items, (event, items)
                    assert text == "".join(map(text_of, items)), (text, items)
                    return event["response"]
        raise AssertionError("the stream ended without `response.completed`")


def text_of(item: Any) -> str:
    return "".join(part["text"] for part in item["content"]) if item["type"] == "message" else ""


def heard_call(item: Any) -> HeardCall:
    if item["type"] == "shell_call":
        [command] = item["action"]["commands"]
        return HeardCall(item["call_id"], json.dumps({"command": command}))
    return HeardCall(item["call_id"], item["arguments" if item["type"] == "function_call" else "input"])
