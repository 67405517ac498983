"""With --keep-first-format, Flightdeck saves nothing new that the first release could not read."""

from collections.abc import Iterator

import pytest
from compatibility.postgres import Postgres

from .fleet import Fleet, new_fleet

HOLD = {"id": "any-reviewer", "action": "require-approval"}
NAMED = HOLD | {"id": "named", "approvers": ["user:alice@example.com"]}
TWO_PEOPLE = HOLD | {"id": "two-people", "quorum": 2}
# No test raises this event, so nothing is sent.
WEBHOOK = {"url": "http://localhost/hook", "events": ["*_LOOP_DETECTED"]}
SLACK = WEBHOOK | {"id": "chat", "format": "slack"}
TEAMS = WEBHOOK | {"id": "channel", "format": "teams"}
OPSGENIE = WEBHOOK | {"id": "on-call", "format": "opsgenie", "token": "test-only-token"}


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    """Its workspace `earlier` was saved before the flag was set."""
    with new_fleet(postgres) as fleet:
        fleet.add_flightdeck().start()
        fleet.apply(
            {"id": "earlier", "policies": [HOLD, NAMED, TWO_PEOPLE], "webhooks": [SLACK, TEAMS, OPSGENIE]}
        )
        fleet.flightdeck.flags.append("--keep-first-format")
        fleet.flightdeck.restart()
        yield fleet


@pytest.mark.parametrize(
    ("collection", "item"),
    [("policies", NAMED), ("policies", TWO_PEOPLE), ("webhooks", TEAMS), ("webhooks", OPSGENIE)],
    ids=["approvers", "quorum", "teams", "opsgenie"],
)
def test_what_would_block_a_rollback_is_refused(
    fleet: Fleet, collection: str, item: dict[str, object]
) -> None:
    answer = fleet.owner.attempt("POST", "config/import", {"workspaces": [{"id": "new", collection: [item]}]})

    assert answer.status_code == 409, answer.text
    message = answer.json()["error"]["message"]
    assert f"`{item['id']}`" in message
    assert "--keep-first-format" in message


def test_the_start_names_each_obstacle(fleet: Fleet) -> None:
    warnings = [line for line in fleet.flightdeck.log().splitlines() if "before a rollback" in line]

    assert len(warnings) == 4
    for obstacle in ["policy `named`", "policy `two-people`", "webhook `channel`", "webhook `on-call`"]:
        [warning] = [line for line in warnings if obstacle in line]
        assert "WARN" in warning
        assert "earlier" in warning


def test_obstacles_can_be_removed_one_at_a_time(fleet: Fleet) -> None:
    for obstacle in ["policies/named", "policies/two-people", "webhooks/channel", "webhooks/on-call"]:
        assert fleet.owner.attempt("DELETE", f"workspaces/earlier/{obstacle}").is_success, obstacle
