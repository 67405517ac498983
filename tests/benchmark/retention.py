"""Whether the database stops growing under a steady load, once old records expire."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from .deployment import deploy
from .measure import admitted, await_shipping, progress
from .plan import Bench
from .report import Row
from .rig import Rig
from .traffic import VARYING, Traffic

SHORT_RETENTION = {
    "retention.calls": "10s",
    "retention.audit": "10s",
    "retention.content": "10s",
    "capture.content": "all",
}
# With the default of a minute, the run would have to be much longer.
NAPTIME = "10s"
CALLS_PER_SECOND = 1000
CALLS_PER_SESSION = 10
CONNECTIONS = 32
# Each step of the run has sessions of its own, and ends with a look at the database's size.
STEPS = 24
MOST_LATE_GROWTH = 0.1


@contextmanager
def frequent_autovacuum(rig: Rig) -> Iterator[None]:
    rig.sql(f"ALTER SYSTEM SET autovacuum_naptime = '{NAPTIME}'")
    rig.sql("SELECT pg_reload_conf()")
    yield
    rig.sql("ALTER SYSTEM RESET autovacuum_naptime")
    rig.sql("SELECT pg_reload_conf()")


def paced_traffic(step: int, seconds: int) -> Traffic:
    return Traffic(
        upstream=VARYING,
        varies=True,
        sessions=CALLS_PER_SECOND * seconds // CALLS_PER_SESSION,
        sender=step,
        connections=CONNECTIONS,
        # A call itself takes about a millisecond.
        pause_ms=1000 * CONNECTIONS // CALLS_PER_SECOND - 1,
    )


def retention(bench: Bench) -> Iterator[Row]:
    rig, seconds = bench.rig, bench.plan.retention_seconds // STEPS
    with frequent_autovacuum(rig), deploy(rig, "retention", settings=SHORT_RETENTION) as deployment:
        database, started = deployment.database, time.monotonic()
        sizes_mb = [database.size() / 1e6]
        for step in range(STEPS):
            admitted(deployment, paced_traffic(step, seconds), seconds)
            # Otherwise a Flightdeck that falls behind would look like one that deletes.
            await_shipping(deployment)
            sizes_mb.append(database.size() / 1e6)
            progress(f"after {time.monotonic() - started:.0f} s: {sizes_mb[-1]:,.1f} MB")
        elapsed = time.monotonic() - started
        rate = deployment.calls() / elapsed
        for name, size in sorted(database.sizes().items(), key=lambda item: -item[1]):
            if size >= 50_000:
                progress(f"  {size / 1e6:8.1f} MB in {name}")

    quarter = STEPS // 4
    title = (
        f"Database growth with a retention of 10 s, last quarter of {elapsed:.0f} s against the first "
        f"({rate:,.0f} calls/s, `autovacuum_naptime={NAPTIME}`, at the end: {sizes_mb[-1]:,.0f} MB)"
    )
    late, early = sizes_mb[-1] - sizes_mb[-1 - quarter], sizes_mb[quarter] - sizes_mb[0]
    yield Row(title, "MB", late, early, at_most=MOST_LATE_GROWTH)
