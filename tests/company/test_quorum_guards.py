"""No second name, and no older replica, gets around a quorum."""

from collections.abc import Iterator
from dataclasses import replace

import pytest
from compatibility.agent import approval_id
from compatibility.postgres import Postgres

from .finance import Finance, result_of_vote, rule
from .fleet import new_fleet
from .vendors import Account


@pytest.fixture(scope="module")
def finance(postgres: Postgres) -> Iterator[Finance]:
    with new_fleet(postgres) as fleet:
        yield Finance(fleet)


def test_a_users_token_cannot_approve_a_call_under_their_subject(finance: Finance) -> None:
    finance.enforce(rule("alice", "bob"))
    alice = Account("alice@example.com")
    signed_on = finance.sign_on.sign_in(alice)
    subject = finance.sign_on.provider.vendor.subject(alice)
    held = finance.hold(finance.agent_with_token({"sub": subject}))

    assert result_of_vote(signed_on, held.id) == 403
    assert finance.results(held.id, "alice", "bob") == [403, "approved"]


def test_a_changed_address_gives_no_second_vote(finance: Finance) -> None:
    finance.enforce(rule(quorum=2))
    dave = Account("dave@example.com", groups=["finance"], identity="dave")
    finance.sign_on.sign_in(dave)
    renamed = finance.sign_on.sign_in(replace(dave, email="david@example.com"))

    cookie_first = finance.hold()
    assert result_of_vote(renamed, cookie_first.id) == "pending"
    assert finance.results(cookie_first.id, "dave", "bob") == [409, "approved"]

    token_first = finance.hold()
    assert finance.results(token_first.id, "dave") == ["pending"]
    assert result_of_vote(renamed, token_first.id) == 409


def test_the_database_refuses_a_grant_that_lacks_votes(finance: Finance) -> None:
    finance.enforce(rule("alice", "bob", quorum=2))
    held = finance.hold()
    assert finance.results(held.id, "alice") == ["pending"]

    # This is how a replica that knows of no votes grants a call.
    with pytest.raises(AssertionError, match="this approval needs votes"):
        finance.fleet.sql(f"UPDATE approvals SET status = 'approved' WHERE id = '{held.id}'")

    assert approval_id(held.retry()) == held.id
    assert finance.results(held.id, "bob") == ["approved"]
