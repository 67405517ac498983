"""What the calls carry, and what the upstreams answer."""

import json
from collections.abc import Callable

PROSE = "The quick brown fox jumps over the lazy dog. "
PII = {"email": "jane.doe@example.com", "phone": "+1 415 555 0132", "card": "4111 1111 1111 1111"}
# Every text opens with this, so that a run with redaction and its base send the same bytes.
OPENING = "Write to {email} or call {phone} about the card {card} today. ".format(**PII)
USAGE = {"prompt_tokens": 250, "completion_tokens": 160, "total_tokens": 410}
ANSWER = {"id": "chatcmpl-1", "created": 1_700_000_000, "model": "gpt-bench"}
STREAMED_WORDS = (OPENING + PROSE * 4).split()[:37]


def compact(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))


def sized(size: int, document: Callable[[str], object]) -> str:
    """JSON of exactly `size` bytes, from a document that has a place for a text."""
    room = size - len(compact(document("")))
    return compact(document((OPENING + PROSE * size)[:room]))


def tool_result() -> str:
    return sized(
        1024,
        lambda text: {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": text}]}},
    )


def varying_tool_result(placeholder: str) -> str:
    """As `tool_result`, once `placeholder` has been replaced with 32 characters."""
    return tool_result().replace(PROSE[:32], placeholder, 1)


def completion() -> str:
    def answer(text: str) -> object:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return {**ANSWER, "object": "chat.completion", "choices": [choice], "usage": USAGE}

    return sized(1024, answer)


def stream_events() -> list[str]:
    """A word in each, so that the phone number and the card are split between events."""

    def chunk(**members: object) -> str:
        return compact({**ANSWER, "object": "chat.completion.chunk", **members})

    def delta(finish_reason: str | None = None, **members: str) -> str:
        return chunk(choices=[{"index": 0, "delta": members, "finish_reason": finish_reason}])

    words = (delta(content=f"{word} ") for word in STREAMED_WORDS)
    ending = (delta("stop"), chunk(choices=[], usage=USAGE), "[DONE]")
    return [f"data: {data}\n\n" for data in (*words, *ending)]


def streamed_text(stream: str) -> str:
    chunks = (json.loads(line.removeprefix("data:")) for line in stream.splitlines() if "{" in line)
    return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
