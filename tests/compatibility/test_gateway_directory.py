"""The new gateway on a released data directory, while Flightdeck is down."""

from collections.abc import Iterator

import pytest
from deploy.machine import ARRESTOR

from . import checks
from .agent import KILLED, Agent, code
from .deployment import Deployment
from .fleet import key
from .recording import Recording
from .upstream import Upstream


@pytest.fixture(scope="module")
def alone(recording: Recording, upstream: Upstream) -> Iterator[Deployment]:
    with recording.open(ARRESTOR) as deployment:
        deployment.start_gateway()
        yield deployment


@pytest.fixture
def agent(alone: Deployment) -> Agent:
    return Agent(alone.gateway.url, key("acme"))


def test_stops_are_in_force(agent: Agent) -> None:
    checks.assert_stops_are_in_force(agent)


def test_an_unreported_auto_kill_is_in_force(agent: Agent) -> None:
    assert agent.in_session("auto-killed-in-outage").call_every_plane() == KILLED


def test_keys_are_accepted(agent: Agent, recording: Recording) -> None:
    checks.assert_keys_are_accepted(agent, recording)


def test_upstreams_get_their_credentials(agent: Agent, upstream: Upstream) -> None:
    checks.assert_upstreams_get_their_credentials(agent, upstream)


def test_rules_are_in_force(agent: Agent, upstream: Upstream) -> None:
    checks.assert_rules_are_in_force(agent, upstream)


def test_a_call_that_needs_approval_is_not_sent(agent: Agent) -> None:
    assert code(agent.in_session("new").tool("payment_refund")) == "mcp_approval_unavailable"


def test_sealed_values_open(agent: Agent, recording: Recording, upstream: Upstream) -> None:
    checks.assert_sealed_values_open(agent, recording, upstream)


def test_it_knows_the_age_of_its_list(alone: Deployment, recording: Recording) -> None:
    age = alone.site.clock.now() - recording.time("list confirmed").timestamp()
    assert alone.gateway.metric("arrestor_revocation_list_age_seconds") == pytest.approx(age, abs=5)


def test_it_restarts_from_the_files_that_it_has_rewritten(stopped: Deployment) -> None:
    stopped.start_gateway()
    stopped.gateway.stop()
    stopped.start_gateway()

    agent = Agent(stopped.gateway.url, key("acme"))
    checks.assert_stops_are_in_force(agent)
    assert agent.in_session("auto-killed-in-outage").call_every_plane() == KILLED
