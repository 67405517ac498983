"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise

from .dialect import INPUT_TOKENS, OUTPUT_TOKENS, Json, named_event, new_id, pieces, require
from .script import Answer, Call, Part, Text, Thinking, WebSearch


class Messages:
    def __init__(self) -> None:
        self._text_by_signature: dict[str, str] = {}
        # By a call's id, the signatures of the thinking in its answer.
        self._signatures_by_call: dict[str, list[str]] = {}

    def check(self, request: Json) -> None:
        require(request["messages"], "at least one message is required")
        for message in request["messages"]:
            require(message["content"], "all messages must have non-empty content")
        turns = turns_of(request["messages"])
        for role, blocks in turns:
            for block in of_type("text", blocks):
                require(block["text"].strip(), "text content blocks must be non-empty")
            for block in of_type("thinking", blocks):
                signed = self._text_by_signature.get(block.get("signature", ""))
                require(signed == block["thinking"], "invalid `signature` in `thinking` block")
            ends_in_thinking = role == "assistant" and blocks[-1]["type"] == "thinking"
            require(not ends_in_thinking, "the final block in an assistant message cannot be `thinking`")
        check_results([blocks for _, blocks in turns])
        self._check_thinking_is_kept(next((b for role, b in reversed(turns) if role == "assistant"), []))

    def _check_thinking_is_kept(self, latest: list[Json]) -> None:
        signatures = [block["signature"] for block in of_type("thinking", latest)]
        for call in of_type("tool_use", latest):
            require(
                self._signatures_by_call.get(call["id"], signatures) == signatures,
                "`thinking` blocks in the latest assistant message cannot be modified",
            )

    def whole(self, request: Json, choices: Sequence[Answer]) -> Json:
        [answer] = choices
        content = [block for part in answer for block in self._blocks(part)]
        calls = of_type("tool_use", content)
        for call in calls:
            self._signatures_by_call[call["id"]] = [b["signature"] for b in of_type("thinking", content)]
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": "tool_use" if calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }

    def _blocks(self, part: Part) -> list[Json]:
        match part:
            case Text(text):
                return [{"type": "text", "text": text}]
            case Thinking(text):
                signature = new_id("signature")
                self._text_by_signature[signature] = text
                return [{"type": "thinking", "thinking": text, "signature": signature}]
            case Call(name, arguments):
                with suppress(ValueError):
                    arguments = json.loads(part.arguments_text)
                return [{"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}]
            case WebSearch(query):
                call = new_id("srvtoolu_")
                return [
                    {"type": "server_tool_use", "id": call, "name": "web_search", "input": {"query": query}},
                    {"type": "web_search_tool_result", "tool_use_id": call, "content": []},
                ]
            case _:
                raise TypeError(f"Messages has no {part}")

    def stream(self, request: Json, whole: Json) -> Iterator[bytes]:
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
        yield named_event(
            "message_start", message=whole | {"content": [], "stop_reason": None, "usage": usage}
        )
        yield named_event("ping")
        for index, block in enumerate(whole["content"]):
            start, deltas = split(block)
            yield named_event("content_block_start", index=index, content_block=start)
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            yield named_event("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield named_event("message_delta", delta=ending, usage={"output_tokens": OUTPUT_TOKENS})
        yield named_event("message_stop")


def of_type(kind: str, blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def turns_of(messages: list[Json]) -> list[tuple[str, list[Json]]]:
    """Each turn's role and blocks. Neighbouring messages of one role are one turn."""

    def blocks_of(message: Json) -> list[Json]:
        content = message["content"]
        return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)

    spoken = [message for message in messages if message["role"] != "system"]
    return [
        (role, [block for message in group for block in blocks_of(message)])
        for role, group in groupby(spoken, key=lambda message: message["role"])
    ]


def check_results(turns: list[list[Json]]) -> None:
    ids = [call["id"] for turn in turns for call in of_type("tool_use", turn)]
    require(len(ids) == len(set(ids)), "`tool_use` ids must be unique")
    for turn, following in pairwise([[], *turns, []]):
        waiting = [call["id"] for call in of_type("tool_use", turn)]
        for result in of_type("tool_result", following):
            require(result["tool_use_id"] in waiting, "a `tool_result` has no `tool_use` before it")
            waiting.remove(result["tool_use_id"])
        require(not waiting, f"`tool_use` ids were found without `tool_result` blocks after: {waiting}")


def split(block: Json) -> tuple[Json, list[Json]]:
    """How a block starts in a stream, and the deltas that complete it."""

    def deltas(kind: str, field: str, text: str) -> list[Json]:
        return [{"type": kind, field: piece} for piece in pieces(text)]

    match block["type"]:
        case "text":
            return block | {"text": ""}, deltas("text_delta", "text", block["text"])
        case "thinking":
            signature = {"type": "signature_delta", "signature": block["signature"]}
            start = block | {"thinking": "", "signature": ""}
            return start, [*deltas("thinking_delta", "thinking", block["thinking"]), signature]
        case "tool_use" | "server_tool_use":
            text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
            return block | {"input": {}}, deltas("input_json_delta", "partial_json", text)
        case _:
            return block, []
