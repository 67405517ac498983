"""Names in the manual's tables. An end-to-end test holds these tables to the code."""

import re
from collections.abc import Iterator
from pathlib import Path


def error_codes(source: Path) -> Iterator[str]:
    """Every code with its statuses, including those that only a fault can cause."""
    catalogue = (source / "docs/errors.md").read_text()
    for code, status, number in re.findall(r"^\| `(\w+)` \| (\d+) \| (-\d+) \|", catalogue, re.MULTILINE):
        yield f"documented gateway error {code} has status {status} and number {number}"
    for status, code in re.findall(r"^\| (\d+) \| `(\w+)` \|", (source / "docs/api.md").read_text(), re.M):
        yield f"documented admin error {code} has status {status}"


def settings(source: Path) -> Iterator[str]:
    tables = (source / "docs/configuration.md").read_text().partition("## Install-wide settings")[2]
    for cell in first_cells(tables):
        yield from (f"setting {name}" for name in re.findall(r"`(\w+\.[\w.-]+)`", cell))


def event_types(source: Path) -> Iterator[str]:
    for cell in first_cells((source / "docs/audit.md").read_text()):
        yield from (f"event {name}" for name in re.findall(r"`([A-Z][A-Z2]*_[A-Z_]+)`", cell))


def first_cells(markdown: str) -> list[str]:
    return re.findall(r"^\|([^|]*)\|", markdown, re.MULTILINE)
