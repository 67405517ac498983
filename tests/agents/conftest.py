from collections.abc import Iterator

import pytest
from harness.dev import Dev, start_dev
from harness.long_hold import LongHolds
from harness.programs import AGENTS, Agent, new_agent
from harness.workspace import Workspace, new_workspace
from sdk_clients.client import Client
from sdk_clients.kinds import Kind


@pytest.fixture(scope="session")
def dev() -> Iterator[Dev]:
    with start_dev() as dev:
        yield dev


@pytest.fixture
def workspace(dev: Dev) -> Iterator[Workspace]:
    with new_workspace(dev) as workspace:
        yield workspace


@pytest.fixture(params=AGENTS)
def agent(request: pytest.FixtureRequest, workspace: Workspace) -> Iterator[Agent]:
    with new_agent(request.param, workspace) as agent:
        yield agent


@pytest.fixture
def client(kind: Kind, workspace: Workspace) -> Client:
    return kind.connect(workspace)


def long_held_agent(item: pytest.Item) -> type[Agent] | None:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("long_held")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: long_held_agent(item) is not None)


@pytest.fixture(scope="session", autouse=True)
def long_holds(request: pytest.FixtureRequest) -> Iterator[LongHolds]:
    """The long holds of the chosen tests start before all other tests, and are judged after them."""
    holds = LongHolds()
    for kind in filter(None, map(long_held_agent, request.session.items)):
        holds.start(kind, request.getfixturevalue("dev"))
    yield holds
    holds.stop()
