from collections.abc import Iterator

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from .stage import Stage, new_stage


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--operation", default="", help="only operations whose 'METHOD /path' has this pattern")
    parser.addoption("--seed", type=int, default=1, help="the seed of the generated requests")
    parser.addoption("--examples", type=int, default=12, help="how many fitting requests an operation gets")


@pytest.fixture(scope="session")
def stage(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stage]:
    # Otherwise Hypothesis keeps its caches in the checkout.
    set_hypothesis_home_dir(tmp_path_factory.mktemp("hypothesis"))
    with new_stage() as stage:
        yield stage
