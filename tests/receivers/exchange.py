"""A request to a vendor, and what comes of it."""

import json
from dataclasses import dataclass, field
from email.message import Message
from typing import Any


@dataclass(frozen=True)
class Request:
    path: str
    query: str
    headers: Message
    content: bytes

    def values(self) -> list[Any]:
        """The JSON values that the body has end to end. A last None marks where it stops being JSON."""
        found = []
        # `int` refuses NaN and Infinity.
        decoder = json.JSONDecoder(parse_constant=int)
        try:
            rest = self.content.decode()
            while rest := rest.lstrip(" \t\r\n"):
                value, end = decoder.raw_decode(rest)
                found.append(value)
                rest = rest[end:]
        except ValueError:
            found.append(None)
        return found

    def json(self) -> Any:
        """None unless the body is one JSON value."""
        values = self.values()
        return values[0] if len(values) == 1 else None

    def is_json(self) -> bool:
        return self.headers.get_content_type() == "application/json"


@dataclass(frozen=True)
class Outcome:
    status: int
    # A string is sent as plain text, and anything else as JSON.
    answer: object
    # Why the message reaches nobody. Teams answers 202 even then.
    problem: str | None = None
    # The lines of text that a person reads.
    lines: list[str] = field(default_factory=list)
    # The links, mentions and markup that the vendor acts on.
    live: list[str] = field(default_factory=list)


def nodes(value: Any, kind: str) -> list[Any]:
    """The objects at any depth whose `type` is `kind`."""
    if isinstance(value, dict):
        if value.get("type") == kind:
            return [value]
        value = list(value.values())
    if not isinstance(value, list):
        return []
    return [node for child in value for node in nodes(child, kind)]
