from collections.abc import Iterator

import pytest
from deploy.machine import ARRESTOR

from .deployment import Deployment
from .recording import Recording, recordings
from .upstream import Upstream, serve_upstream

pytest.register_assert_rewrite(f"{__package__}.checks")

RECORDINGS = recordings()
# Otherwise pytest would skip every test.
assert RECORDINGS, "there is no recording"


@pytest.fixture(scope="session", params=RECORDINGS, ids=lambda recording: recording.directory.name)
def recording(request: pytest.FixtureRequest) -> Recording:
    assert isinstance(request.param, Recording)
    return request.param


@pytest.fixture(scope="module")
def upstream() -> Iterator[Upstream]:
    with serve_upstream() as upstream:
        yield upstream


@pytest.fixture
def stopped(recording: Recording, upstream: Upstream) -> Iterator[Deployment]:
    """A copy of the recorded deployment for one test, which starts the new build's servers on it."""
    with recording.open(ARRESTOR) as deployment:
        yield deployment
