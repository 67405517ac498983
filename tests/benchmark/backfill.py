"""Brings past calls into a deployment, as spool files that a gateway finds at its start and ships."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .client import new_name
from .deployment import Deployment, start
from .measure import progress
from .past_calls import PastCalls, uuid7
from .processes import free_port, require, wait_for

# About 450 MB. One chunk is written while the one before is shipped.
CALLS_PER_CHUNK = 500_000
# About 8 MB, as in a gateway's own files.
LINES_PER_FILE = 18_000
SECONDS_PER_CHUNK = 1800


@dataclass(frozen=True)
class Chunk:
    """The spool of one earlier run of a gateway."""

    data: Path
    boot: str
    events: int

    def is_shipped(self) -> bool:
        return not any((self.data / "spool").glob(f"{self.boot}_*"))


def write_chunk(data: Path, lines: Iterator[str]) -> Chunk:
    boot, offset, events = uuid7(time.time_ns() // 1000, new_name()[-18:]), 0, 0
    (data / "spool").mkdir(parents=True)
    while batch := list(islice(lines, LINES_PER_FILE)):
        offset += (data / "spool" / f"{boot}_{offset:020d}.v1.jsonl").write_bytes("".join(batch).encode())
        events += len(batch)
    return Chunk(data, boot, events)


def backfill(deployment: Deployment, past: PastCalls, numbers: range) -> None:
    """Returns once these calls are stored and in the lists. Nothing else may be shipped meanwhile."""
    chunks = (
        write_chunk(deployment.home / f"chunk-{numbers[at]}", past.lines(numbers[at : at + CALLS_PER_CHUNK]))
        for at in range(0, len(numbers), CALLS_PER_CHUNK)
    )
    before, shipped, started = deployment.events_stored(), 0, time.monotonic()
    upcoming = next(chunks, None)
    while chunk := upcoming:
        flags = (f"--flightdeck=http://127.0.0.1:{deployment.internal_port}", f"--data-dir={chunk.data}")
        with start(
            "gateway",
            deployment.home / "backfill.log",
            deployment.keys,
            free_port(),
            *flags,
            "--spool-size=8GiB",
        ):
            upcoming = next(chunks, None)
            wait_for("a chunk to be shipped", chunk.is_shipped, SECONDS_PER_CHUNK, pause=0.2)
        shutil.rmtree(chunk.data)
        shipped += chunk.events
        stored = deployment.events_stored() - before
        require(stored == shipped, f"{stored} events are stored, not {shipped}")
        progress(f"{stored:,} events stored in {time.monotonic() - started:.0f} s")
    deployment.database.await_lists(seconds=3600)
