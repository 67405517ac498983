from collections.abc import Iterator

import pytest
from compatibility.postgres import Postgres

from .fleet import start_postgres


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """Pass it to `new_fleet`, which gives each fleet a database of its own."""
    with start_postgres() as postgres:
        yield postgres
