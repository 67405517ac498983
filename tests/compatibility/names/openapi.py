"""The admin API's routes, with their roles, parameters and fields. These include the fleet file's fields."""

from collections.abc import Iterator
from typing import Any


def names(document: Any) -> Iterator[str]:
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"api {method.upper()} {path}"
            yield route
            yield from (f"{route} role {role}" for role in operation["x-roles"])
            for parameter in operation.get("parameters", []):
                yield f"{route} {parameter['in']} {parameter['name']}"
            for part, content in bodies(operation):
                for media_type, body in content.items():
                    yield f"{route} {part} {media_type}"
                    schema = body.get("schema", {})
                    yield from (f"{route} {part} {field}" for field in fields(document, schema, ""))


def bodies(operation: Any) -> Iterator[tuple[str, Any]]:
    yield "takes", operation.get("requestBody", {}).get("content", {})
    for status, response in operation["responses"].items():
        if status.startswith("2"):
            yield "gives", response.get("content", {})


def fields(document: Any, schema: Any, path: str, within: tuple[str, ...] = ()) -> Iterator[str]:
    """Paths such as `.items[].status`, and values such as `.items[].status=pending`.

    References are followed, since clients never see the names of schemas.
    """
    if not isinstance(schema, dict):
        return
    reference = schema.get("$ref")
    # `within` holds the references that led here, so that a recursive schema ends.
    if reference and reference not in within:
        target = document["components"]["schemas"][reference.rpartition("/")[2]]
        yield from fields(document, target, path, (*within, reference))

    for name, member in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from fields(document, member, f"{path}.{name}", within)
    yield from fields(document, schema.get("items"), f"{path}[]", within)
    yield from fields(document, schema.get("additionalProperties"), f"{path}.*", within)
    for combination in ("allOf", "anyOf", "oneOf"):
        for alternative in schema.get(combination, []):
            yield from fields(document, alternative, path, within)

    yield from (f"{path}={value}" for value in schema.get("enum", []))
    if "const" in schema:
        yield f"{path}={schema['const']}"
