"""Measures Arrestor against nginx. Exits 0 with a table, misses included, or 1 if a run was not valid."""

import argparse
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from .backends import backends
from .builds import BASE_BINARY, builds
from .cluster import cluster
from .evidence import verify
from .features import features, streams
from .history import history
from .measure import progress
from .memory import memory
from .models import models
from .plan import FULL, QUICK, Bench
from .processes import Failure
from .report import Row, machine, table
from .retention import retention
from .rig import Rig
from .speed import cost, scaling, sustained
from .storage import storage
from .tokens import tokens
from .urgency import urgency

SECTIONS = {
    section.__name__: section
    for section in (
        cost,
        sustained,
        verify,
        models,
        features,
        streams,
        tokens,
        scaling,
        memory,
        cluster,
        backends,
        storage,
        urgency,
        retention,
        history,
        builds,
    )
}
ON_REQUEST = [history] if BASE_BINARY else [history, builds]
DEFAULT_SECTIONS = [name for name, section in SECTIONS.items() if section not in ON_REQUEST]
TIME_LIMIT_SECONDS = 70 * 60
HISTORY_TIME_LIMIT_SECONDS = 5 * 3600


def interrupt(number: int, _frame: object) -> None:
    raise Failure("out of time" if number == signal.SIGALRM else "interrupted")


def show_logs(directory: Path) -> None:
    for log in sorted(directory.glob("*/*log")):
        for line in log.read_text(errors="replace").splitlines()[-3:]:
            progress(f"{log.relative_to(directory)}: {line}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="small and short, to try the benchmark itself")
    parser.add_argument("--only", action="append", choices=SECTIONS, help="run this section; may be repeated")
    options = parser.parse_args()
    chosen = options.only or DEFAULT_SECTIONS
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, interrupt)
    signal.alarm(HISTORY_TIME_LIMIT_SECONDS if history.__name__ in chosen else TIME_LIMIT_SECONDS)

    rows: list[Row] = []
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="arrestor-bench-") as directory:
        try:
            with ExitStack() as stack:
                bench = Bench(Rig(stack, Path(directory)), QUICK if options.quick else FULL)
                about = machine(bench.rig)
                for name, section in SECTIONS.items():
                    if name in chosen:
                        progress(f"{name}, at {time.monotonic() - started:.0f} s")
                        rows.extend(section(bench))
        except (Failure, OSError) as failure:
            show_logs(Path(directory))
            progress(f"measured so far:\n{table(rows)}")
            progress(f"FAILED: {failure}")
            return 1
    kind = "Quick run, too small to quote" if options.quick else "Run"
    print(f"{table(rows)}\n\n{about}\n- {kind}: {time.monotonic() - started:.0f} s")
    return 0


sys.exit(main())
