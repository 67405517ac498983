"""Checks a JSON value against a rule, which is one of these:

- a type;
- a regular expression, which must match the whole of a string;
- a list of alternatives;
- a pair of the rule for a list's items and their greatest number, or a range for their number;
- a dict with a rule for each member. A name that ends in "?" is optional.
"""

import re
from typing import Any

URL = "https?://[^ ]+"
GUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
ANY_NUMBER = 2**19


def fault(value: Any, rule: Any, path: str = "body") -> str | None:
    """Says how `value` breaks `rule`, if it does."""
    if isinstance(rule, list):
        return _fault_in_alternatives(value, rule, path)
    if isinstance(rule, tuple):
        return _fault_in_items(value, rule, path)
    if isinstance(rule, dict):
        return _fault_in_members(value, rule, path)
    if isinstance(rule, str):
        fits = isinstance(value, str) and re.fullmatch(rule, value, re.DOTALL)
        return None if fits else f"{path} must match {rule}"
    return None if type(value) is rule else f"{path} must be {rule.__name__}"


def _fault_in_alternatives(value: Any, alternatives: list[Any], path: str) -> str | None:
    problems = []
    for rule in alternatives:
        problem = fault(value, rule, path)
        if problem is None:
            return None
        if problem not in problems:
            problems.append(problem)
    return "; or ".join(problems)


def _fault_in_items(value: Any, rule: tuple[Any, int | range], path: str) -> str | None:
    item_rule, limit = rule
    lengths = limit if isinstance(limit, range) else range(1, limit + 1)
    if not isinstance(value, list) or len(value) not in lengths:
        return f"{path} must list {lengths[0]} to {lengths[-1]} items"
    for index, item in enumerate(value):
        if problem := fault(item, item_rule, f"{path}[{index}]"):
            return problem
    return None


def _fault_in_members(value: Any, rules: dict[str, Any], path: str) -> str | None:
    if not isinstance(value, dict):
        return f"{path} must be dict"
    for written_name, rule in rules.items():
        name = written_name.removesuffix("?")
        if name not in value and written_name.endswith("?"):
            continue
        if problem := fault(value.get(name), rule, f"{path}.{name}"):
            return problem
    for name in value:
        if name not in rules and f"{name}?" not in rules:
            return f"{path}.{name} is unknown"
    return None
