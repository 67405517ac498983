"""Makes the requests for one operation: a valid one, generated ones, and mixtures of the two."""

from collections.abc import Iterator
from typing import Any

import hypothesis
from hypothesis.errors import Unsatisfiable
from schemathesis import APIOperation, Case, GenerationMode
from schemathesis.core.control import SkipTest

from .samples import QUERY_VALUES, body_for

Operation = APIOperation[Any, Any, Any, Any]


def valid_case(operation: Operation, ids: dict[str, str]) -> Case[Any]:
    """A request that should succeed. It has the workspace and what is required, and no other option."""
    names = [it.name for it in operation.query if it.is_required or it.name == "workspace_id"]
    query = {name: QUERY_VALUES[name] for name in names if name in QUERY_VALUES}
    case = operation.Case(path_parameters=ids, query=query)
    if operation.body:
        case.body, case.media_type = body_for(operation.label), "application/json"
    return case


def generated_cases(operation: Operation, ids: dict[str, str], seed: int, count: int) -> Iterator[Case[Any]]:
    """Up to `count` requests that fit the description, and half as many that break it."""
    valid = valid_case(operation, ids)
    for number, case in enumerate(generate(operation, GenerationMode.POSITIVE, seed, count)):
        # One in four stays as it was generated, and so names nothing that exists.
        if number % 4 != 3:
            aim(case, ids)
        if number % 2 == 0:
            make_plausible(case, valid, number // 2)
        yield case
    for case in generate(operation, GenerationMode.NEGATIVE, seed, count // 2):
        aim(case, ids)
        yield case


def aim(case: Case[Any], ids: dict[str, str]) -> None:
    """Points the request at real things, so that it gets past the 404."""
    case.path_parameters = dict(ids)
    case.query |= {
        name: QUERY_VALUES[name] for name in case.query if name.endswith("_id") and name in QUERY_VALUES
    }
    # A made-up version would end the request before its body is read.
    case.headers.pop("If-Match", None)


def make_plausible(case: Case[Any], valid: Case[Any], turn: int) -> None:
    """Keeps the generated switches and one field of the body. The rest comes from the valid request."""
    switches = {name: value for name, value in case.query.items() if str(value).lower() in ("true", "false")}
    filters = {name: QUERY_VALUES[name] for name in case.query if name in QUERY_VALUES}
    case.query = switches | filters | valid.query
    if isinstance(case.body, dict) and isinstance(valid.body, dict):
        generated, case.body = case.body, dict(valid.body)
        if fields := sorted(generated.keys() - {"id"}):
            field = fields[turn % len(fields)]
            case.body[field] = generated[field]


def generate(operation: Operation, mode: GenerationMode, seed: int, count: int) -> list[Case[Any]]:
    """The cases are only collected here. Hypothesis cannot shrink a request that changes the server."""
    cases: list[Case[Any]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def collect(case: Case[Any]) -> None:
        cases.append(case)

    try:
        collect()
    except (SkipTest, Unsatisfiable):
        # An operation that takes only free text cannot be sent anything invalid.
        if mode is GenerationMode.POSITIVE:
            raise
    return cases
