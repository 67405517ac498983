"""The gRPC methods, and the fields and enum values with their numbers. The servers offer no reflection."""

import re
from collections.abc import Iterator


def names(proto: str) -> Iterator[str]:
    without_comments = re.sub(r"//.*", "", proto)
    package = ""
    # The messages, enums and services that enclose a statement.
    scopes: list[str] = []
    for text, end in re.findall(r"([^;{}]*)([;{}])", without_comments):
        words = text.split()
        if end == "{":
            # The fields of a `oneof` are numbered with those of their message.
            scopes.append("" if words[0] == "oneof" else f".{words[1]}")
        elif end == "}":
            scopes.pop()
        elif words[:1] == ["package"]:
            package = words[1]
        elif scopes:
            without_options = " ".join(words).partition(" [")[0]
            yield f"grpc {package}{''.join(scopes)} {without_options}"
