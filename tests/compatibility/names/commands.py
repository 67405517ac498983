"""Commands, their flags and their variables, read from `--help`."""

import re
from collections.abc import Iterator
from pathlib import Path

from deploy.machine import run, variables

FLAG = re.compile(r"^ {2,6}(?:(-\w), )?(--[\w-]+)", re.MULTILINE)


def names(binary: Path) -> Iterator[str]:
    yield from of_command(binary, [])
    yield from (f"keygen prints {name}" for name in variables(run(binary, "keygen")))


def of_command(binary: Path, words: list[str]) -> Iterator[str]:
    text = run(binary, *words, "--help")
    yield from of_help(" ".join(["command", "arrestor", *words]), text)
    listing = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for word in re.findall(r"^  ([\w-]+)", listing, re.MULTILINE):
        if word != "help":
            yield from of_command(binary, [*words, word])


def of_help(command: str, text: str) -> Iterator[str]:
    yield command
    # Splitting gives the text before the first flag, then three parts for each flag.
    arguments, *parts = FLAG.split(text)
    yield from (f"{command} {value}" for value in possible_values(arguments))
    for short, flag, description in zip(parts[0::3], parts[1::3], parts[2::3], strict=True):
        yield f"{command} {flag}"
        if short:
            yield f"{command} {flag} or {short}"
        yield from (f"{command} {flag} or ${name}" for name in re.findall(r"\[env:\s+(\w+)", description))
        yield from (f"{command} {flag}={value}" for value in possible_values(description))


def possible_values(description: str) -> Iterator[str]:
    for listing in re.findall(r"\[possible\s+values:([^]]*)\]", description):
        yield from (value.strip() for value in listing.split(","))
    # Values that have descriptions of their own are given a line each.
    yield from re.findall(r"^\s+- ([\w-]+)", description.partition("Possible values:")[2], re.MULTILINE)
