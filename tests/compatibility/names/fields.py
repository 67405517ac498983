"""The fields of a JSON document."""

from collections.abc import Iterator


def fields(document: object, path: str = "") -> Iterator[str]:
    """Paths such as `.error.data[].reason`."""
    if isinstance(document, dict):
        for name, value in document.items():
            yield f"{path}.{name}"
            yield from fields(value, f"{path}.{name}")
    elif isinstance(document, list):
        for item in document:
            yield from fields(item, f"{path}[]")
