"""Every operation in the description that Flightdeck serves answers as described, whatever it is sent."""

import re
from collections import Counter
from contextlib import closing

import pytest
import schemathesis
from deploy.machine import http

from .cases import Operation, generated_cases, valid_case
from .client import Client
from .stage import Stage

# Of the generated requests. Below this, the test would be checking little but errors.
LEAST_SHARE_OF_SUCCESSES = 0.2


def served_operations(stage: Stage) -> list[Operation]:
    description = http.get(f"{stage.admin.url}/openapi.json").raise_for_status().json()
    # The test sends real tokens, so none is generated.
    config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
    schema = schemathesis.openapi.from_dict(description, config=config)
    schema.validate()
    return [schema[path][method] for path in schema for method in schema[path]]


def is_read(operation: Operation) -> bool:
    return operation.method.upper() == "GET"


def test_every_operation(stage: Stage, subtests: pytest.Subtests, pytestconfig: pytest.Config) -> None:
    pattern, seed, count = map(pytestconfig.getoption, ("operation", "seed", "examples"))
    operations = served_operations(stage)
    chosen = [operation for operation in operations if re.search(pattern, operation.label)]
    assert chosen, f"no operation matches {pattern!r}"

    statuses: Counter[int] = Counter()
    for operation in chosen:
        with subtests.test(operation.label), closing(Client(stage)) as client:
            ids = stage.real_ids(operation.path)
            try:
                send_valid_requests(stage, client, operation, ids)
                for case in generated_cases(operation, ids, seed, count):
                    statuses[client.send(case, stage.admin.token)[0]] += 1
                if not is_read(operation):
                    read_back(stage, client, operation, ids, operations)
                if client.faults:
                    pytest.fail("\n\n".join([*client.faults.values(), stage.log()[-1500:]]), pytrace=False)
            finally:
                if not is_read(operation):
                    stage.reset()

    print(f"{len(chosen)} operations. Generated requests by status: {sorted(statuses.items())}")
    successes = sum(times for status, times in statuses.items() if status < 300)
    # A single operation may well succeed only once, as a deletion does.
    if not pattern:
        assert successes >= LEAST_SHARE_OF_SUCCESSES * statuses.total(), statuses


def send_valid_requests(stage: Stage, client: Client, operation: Operation, ids: dict[str, str]) -> None:
    """The owner must succeed. A stranger and a reviewer bring out the 401 and the 403."""
    status, exchange = client.send(valid_case(operation, ids), stage.admin.token)
    if not (status == 200 if is_read(operation) else 200 <= status < 300):
        client.faults["refused"] = f"The valid request failed. Does samples.py need an entry?\n{exchange}"
    for token in ("not-a-token", stage.reviewer_token):
        client.send(valid_case(operation, ids), token)


def read_back(
    stage: Stage, client: Client, change: Operation, ids: dict[str, str], operations: list[Operation]
) -> None:
    """What a change has stored must also be readable, at its own path and at those above it."""
    for read in filter(is_read, operations):
        if f"{change.path}/".startswith(f"{read.path}/"):
            own_ids = {name: value for name, value in ids.items() if f"{{{name}}}" in read.path}
            client.send(valid_case(read, own_ids), stage.admin.token)
