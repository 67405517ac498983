"""Shifts the servers' clocks with datefudge, so that a recording never grows old.

Kills expire, budgets start again and approvals time out. Rather than edit the recorded times, the tests
run Postgres and Arrestor at a chosen moment after the recording, whatever today's date is.

libfaketime will not do: it shows Postgres's signal handlers the real time, so timeouts fire at random.
"""

import os
import shutil
import time
from datetime import datetime
from pathlib import Path

from benchmark.processes import require


class Clock:
    """A clock that reads `start` when it is made, and then runs at the normal speed."""

    def __init__(self, start: datetime, directory: Path) -> None:
        library = os.environ.get("DATEFUDGE_LIBRARY", "")
        require(os.path.isfile(library), "DATEFUDGE_LIBRARY must name datefudge.so; tests/run sets it")
        # Under root, Postgres runs as another user, to whom the checkout may be closed.
        self._library = Path(shutil.copy(library, directory))
        self._library.chmod(0o755)
        self._seconds_behind = round(time.time() - start.timestamp())

    def now(self) -> float:
        """In Unix seconds."""
        return time.time() - self._seconds_behind

    def variables(self) -> dict[str, str]:
        """The environment that puts a program on this clock."""
        return {"LD_PRELOAD": str(self._library), "DATEFUDGE": str(self._seconds_behind)}
