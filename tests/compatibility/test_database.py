"""The new Flightdeck on a released database. Nothing here changes what is stored."""

import hashlib
from collections.abc import Iterator

import pytest
from deploy.machine import ARRESTOR, REPO

from . import answers
from .admin import Admin, Browser
from .deployment import Deployment
from .evidence import records
from .inventory import missing_kinds
from .recording import Recording
from .scenario.administration import PLATFORM_ROLES, WORKSPACE_ROLES
from .upstream import Upstream


@pytest.fixture(scope="module")
def upgraded(recording: Recording, upstream: Upstream) -> Iterator[Deployment]:
    with recording.open(ARRESTOR) as deployment:
        deployment.start_flightdeck()
        yield deployment


def test_the_recording_holds_every_kind_of_row(stopped: Deployment) -> None:
    assert missing_kinds(stopped.postgres) == []

    stopped.postgres.sql("DELETE FROM approvals WHERE is_cancelled")
    assert "approvals WHERE is_cancelled" in missing_kinds(stopped.postgres)


def test_released_migrations_are_unchanged(stopped: Deployment) -> None:
    """The release wrote the SHA-384 of each into the database."""
    released = stopped.postgres.sql("SELECT version, encode(checksum, 'hex') FROM _sqlx_migrations")
    present = []
    for file in (REPO / "migrations").glob("*.sql"):
        version = int(file.name.partition("_")[0])
        present.append(f"{version}|{hashlib.sha384(file.read_bytes()).hexdigest()}")
    assert len(released) >= 3
    assert set(released) <= set(present)


def test_the_api_gives_the_same_answers(upgraded: Deployment, recording: Recording) -> None:
    assert answers.changed_answers(upgraded.admin, recording.json("answers.json")) == []


def test_an_export_has_the_same_records(upgraded: Deployment, recording: Recording) -> None:
    exported = records(upgraded.admin.send("GET", "audit/export").text)
    released = records(recording.text("export.jsonl"))
    assert list(answers.changes(released, exported)) == []


def test_a_released_fleet_export_applies_without_changes(upgraded: Deployment, recording: Recording) -> None:
    fleet = recording.json("answers.json")["config/export"]
    assert upgraded.admin.post("config/import?dry_run=true&prune=true", fleet)["changes"] == []


@pytest.mark.parametrize("role", PLATFORM_ROLES + WORKSPACE_ROLES)
def test_tokens_keep_their_roles(upgraded: Deployment, recording: Recording, role: str) -> None:
    holder = Admin(upgraded.admin.url, recording.held(f"{role} token"))
    assert holder.attempt("GET", "workspaces/acme").is_success
    assert holder.attempt("GET", "workspaces/strict").is_success == (role in PLATFORM_ROLES)
    assert holder.attempt("GET", "tokens").is_success == (role == "owner")


def test_a_deleted_token_stays_deleted(upgraded: Deployment, recording: Recording) -> None:
    holder = Admin(upgraded.admin.url, recording.held("deleted token"))
    assert holder.attempt("GET", "workspaces").status_code == 401


def test_people_stay_signed_in(upgraded: Deployment, recording: Recording) -> None:
    url = upgraded.admin.url
    assert "reviewer@example.com" in Browser(url, recording.held("user cookie")).open("/approvals").text
    assert Browser(url, recording.held("owner cookie")).open("/users").is_success
    assert Browser(url, "made-up").open("/approvals").is_redirect
