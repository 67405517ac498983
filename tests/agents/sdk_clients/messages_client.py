"""Messages, through the `anthropic` SDK."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from anthropic import Anthropic

from .client import MODEL, SCHEMA, TOOL, Client, Delivery, Heard, HeardCall


class MessagesClient(Client):
    ENDED, WAITS = "end_turn", "tool_use"

    def __init__(self, sdk: Anthropic, delivery: Delivery) -> None:
        super().__init__(delivery)
        self._messages = sdk.messages

    def results(self, calls: Sequence[HeardCall], result: str) -> list[Any]:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
        return [{"role": "user", "content": blocks}]

    def send(self, news: list[Any]) -> Heard:
        self.history += news
        message = self._ask()
        blocks = message["content"]
        self.history.append({"role": "assistant", "content": blocks})
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [HeardCall(b["id"], as_text(b["input"])) for b in blocks if b["type"] == "tool_use"]
        return Heard(text, calls, message["stop_reason"])

    def _ask(self) -> Any:
        tools = [{"name": TOOL, "input_schema": SCHEMA}]
        request: dict[str, Any] = {"model": MODEL, "max_tokens": 1000, "tools": tools}
        match self.delivery:
            case "whole":
                return self._messages.create(messages=self.history, **request).to_dict()
            case "raw":
                with self._messages.create(messages=self.history, stream=True, **request) as events:
                    return self._accumulate(event.to_dict() for event in events)
            case "helper":
                with self._messages.stream(messages=self.history, **request) as stream:
                    for text in stream.text_stream:
                        self.streamed_text += text
                    return stream.get_final_message().to_dict()

    def _accumulate(self, events: Iterable[Any]) -> Any:
        """Fails unless the blocks come one at a time, and are numbered without a gap."""
        blocks: list[Any] = []
        is_open, message = False, None
        for event in events:
            match event["type"]:
                case "message_start":
                    assert message is None, event
                    message = event["message"] | {"content": blocks}
                case "content_block_start":
                    assert not is_open and event["index"] == len(blocks), event
                    blocks.append(event["content_block"])
                    is_open = True
                case "content_block_delta":
                    assert is_open and event["index"] == len(blocks) - 1, event
                    [(field, piece)] = [item for item in event["delta"].items() if item[0] != "type"]
                    blocks[-1][field] = blocks[-1].get(field, "") + piece
                    self.streamed_text += event["delta"].get("text", "")
                case "content_block_stop":
                    assert is_open and event["index"] == len(blocks) - 1, event
                    if "partial_json" in blocks[-1]:
                        blocks[-1]["input"] = parse_if_json(blocks[-1].pop("partial_json"))
                    is_open = False
                case "message_delta":
                    assert not is_open, event
                    message |= event["delta"]
                case "message_stop":
                    return message
        raise AssertionError("the stream ended without `message_stop`")


def parse_if_json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
