"""Metrics with their types and labels. Counters start at 0, so this also names every error code."""

import re
from collections.abc import Iterator


def names(server: str, scrape: str) -> Iterator[str]:
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", scrape, re.MULTILINE):
        yield f"metric {server} {name} is a {kind}"
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", scrape, re.MULTILINE):
        yield f"metric {server} {name}"
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            yield f"metric {server} {name} {label}={value}"
