"""The checks can fail: each test damages a copy of the recording, and expects a check to notice."""

import shutil

import pytest
from benchmark.processes import Failure

from . import answers, checks
from .agent import ALLOWED, Agent
from .deployment import Deployment
from .fleet import key
from .recording import Recording
from .upstream import Upstream


def test_an_answer_may_only_gain_fields() -> None:
    old = {"items": [{"id": "a", "active": True, "reason": None}]}
    assert list(answers.changes(old, {"items": [old["items"][0] | {"new": 1}], "more": 2})) == []
    assert list(answers.changes(old, {"items": []})) == [" .items had 1 items, and has 0"]
    assert list(answers.changes(old, {"items": [{"id": "b", "active": 1}]})) == [
        " .items [0] .id was 'a', and is 'b'",
        " .items [0] .active was True, and is 1",
        " .items [0] .reason is gone",
    ]


def test_damage_to_the_database(stopped: Deployment, recording: Recording, upstream: Upstream) -> None:
    stopped.postgres.sql("""
        UPDATE kills SET reason = 'Damaged' WHERE session_id = 'killed-for-good';
        DELETE FROM revocations WHERE subject = 'session recovered';
    """)
    shutil.rmtree(stopped.gateway_directory)
    stopped.start_flightdeck()
    changed = answers.changed_answers(stopped.admin, recording.json("answers.json"))
    assert any(change.endswith("was 'Refund loop', and is 'Damaged'") for change in changed)

    stopped.postgres.sql("""
        UPDATE upstreams SET sealed_credentials = sealed_credentials || '\\x00'::bytea WHERE id = 'anthropic';
    """)
    stopped.start_gateway()
    agent = Agent(stopped.gateway.url, key("acme"))
    with pytest.raises(AssertionError, match="recovered"):
        checks.assert_stops_are_in_force(agent)
    with pytest.raises(AssertionError, match="model_not_found"):
        checks.assert_upstreams_get_their_credentials(agent, upstream)


def test_a_build_with_an_edited_migration_does_not_start(stopped: Deployment) -> None:
    """So the other tests also show that the binary has the released migrations."""
    stopped.postgres.sql("UPDATE _sqlx_migrations SET checksum = sha384('edited') WHERE version = 2")
    with pytest.raises(Failure, match="cannot migrate"):
        stopped.start_flightdeck()


def test_the_unreported_auto_kill_is_only_in_the_saved_list(stopped: Deployment) -> None:
    saved = stopped.gateway_directory / "revocations.v1"
    changes = saved.read_text().splitlines(keepends=True)
    saved.write_text("".join(changes[:-1]))
    stopped.start_gateway()
    assert Agent(stopped.gateway.url, key("acme"), "auto-killed-in-outage").call_every_plane() == ALLOWED
