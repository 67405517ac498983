"""Chat Completions, through the `openai` SDK."""

from collections.abc import Iterable, Sequence
from typing import Any

from openai import OpenAI

from .client import MODEL, SCHEMA, TOOL, Client, Delivery, Heard, HeardCall


class ChatClient(Client):
    ENDED, WAITS = "stop", "tool_calls"

    def __init__(self, sdk: OpenAI, delivery: Delivery) -> None:
        super().__init__(delivery)
        self._completions = sdk.chat.completions

    def results(self, calls: Sequence[HeardCall], result: str) -> list[Any]:
        return [{"role": "tool", "tool_call_id": call.id, "content": result} for call in calls]

    def send(self, news: list[Any]) -> Heard:
        self.history += news
        [choice] = self.choices(1)
        return self.follow(choice)

    def follow(self, choice: Any) -> Heard:
        """Goes on with this one of the model's choices."""
        self.history.append(choice["message"])
        calls = [heard_call(call) for call in choice["message"].get("tool_calls") or []]
        return Heard(choice["message"].get("content") or "", calls, choice["finish_reason"])

    def choices(self, n: int) -> Any:
        tools = [{"type": "function", "function": {"name": TOOL, "parameters": SCHEMA}}]
        request: dict[str, Any] = {"model": MODEL, "messages": self.history, "tools": tools, "n": n}
        match self.delivery:
            case "whole":
                return self._completions.create(**request).to_dict()["choices"]
            case "raw":
                with self._completions.create(stream=True, **request) as chunks:
                    return self._accumulate((chunk.to_dict() for chunk in chunks), n)
            case "helper":
                with self._completions.stream(**request) as stream:
                    for event in stream:
                        if event.type == "content.delta":
                            self.streamed_text += event.delta
                    return stream.get_final_completion().to_dict()["choices"]

    def _accumulate(self, chunks: Iterable[Any], n: int) -> Any:
        """Fails unless each choice's calls are numbered without a gap, and its finish comes last."""
        choices: list[Any] = [{"message": {}, "finish_reason": None} for _ in range(n)]
        for step in (step for chunk in chunks for step in chunk["choices"]):
            choice, delta = choices[step["index"]], step["delta"]
            assert choice["finish_reason"] is None, step
            choice["finish_reason"] = step.get("finish_reason")
            message = choice["message"]
            if delta.get("role"):
                message["role"] = delta["role"]
            if delta.get("content"):
                message["content"] = message.get("content", "") + delta["content"]
                self.streamed_text += delta["content"]
            for piece in delta.get("tool_calls") or []:
                add_piece(message.setdefault("tool_calls", []), piece)
        return choices


def add_piece(calls: list[Any], piece: Any) -> None:
    index = piece.pop("index")
    if "id" in piece:
        assert index == len(calls), piece
        calls.append(piece)
    else:
        [(kind, fields)] = piece.items()
        for field, text in fields.items():
            calls[index][kind][field] += text


def heard_call(call: Any) -> HeardCall:
    is_custom = call["type"] == "custom"
    return HeardCall(call["id"], call["custom"]["input"] if is_custom else call["function"]["arguments"])
