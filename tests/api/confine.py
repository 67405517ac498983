"""Keeps generated data from making Flightdeck or a gateway contact any host but the test's own mock."""

import re
from typing import Any

URL_FIELD = re.compile(r"(.*[-_])?ur[il]|issuer", re.IGNORECASE)
# URL parsers ignore tabs and line breaks, and accept `http:host` without the slashes.
URL_TEXT = re.compile(r"://|https?:", re.IGNORECASE)
# A webhook of these formats goes to the vendor unless it is given a URL.
HAS_DEFAULT_URL = re.compile("pagerduty|opsgenie", re.IGNORECASE)


def confine(value: Any, mock_url: str) -> Any:
    """A copy of a request's body in which every URL is `mock_url`.

    The body may be invalid in any way, so nothing here relies on its shape. For example, the server may
    read a list as an object's fields in order, or a string as a whole YAML file.
    """
    match value:
        case dict():
            confined = {
                name: mock_url if URL_FIELD.fullmatch(str(name)) else confine(member, mock_url)
                for name, member in value.items()
            }
            if vendor := HAS_DEFAULT_URL.search(str(value.get("format"))):
                confined |= {"format": vendor[0].lower(), "url": mock_url}
            return confined
        case list() | tuple():
            if any(isinstance(item, dict) and HAS_DEFAULT_URL.search(str(list(item))) for item in value):
                return [mock_url]
            return [confine(item, mock_url) for item in value]
        case str():
            return mock_url if may_name_a_host(value) else value
        case bytes():
            return mock_url.encode() if may_name_a_host(value.decode("latin-1")) else value
        case None | bool() | int() | float():
            return value
        case _:
            raise TypeError(f"cannot tell whether {value!r} names a host")


def may_name_a_host(text: str) -> bool:
    return bool(URL_TEXT.search(re.sub(r"\s", "", text)) or HAS_DEFAULT_URL.search(text))
