from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite(f"{__package__}.fleet", f"{__package__}.kubernetes")

from .kubernetes import Cluster, Release  # noqa: E402
from .machine import Machine, new_machine  # noqa: E402


@pytest.fixture
def machine() -> Iterator[Machine]:
    with new_machine() as machine:
        yield machine


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    with new_machine() as machine:
        yield Cluster(machine)


@pytest.fixture
def release(cluster: Cluster) -> Release:
    return Release(cluster)
