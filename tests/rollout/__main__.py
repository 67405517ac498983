"""Runs each scenario and checks its history. Exits 0 if all passed, and otherwise 1."""

import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmark.processes import Failure

from .checks import CHECKS
from .forgeries import unnoticed_forgeries
from .history import History
from .options import Scenario, chosen_scenarios
from .replicas import PRESENT
from .roll import roll

SECONDS_PER_SCENARIO = 300
PROBLEMS_SHOWN_PER_CHECK = 5


def interrupt(number: int, _frame: object) -> None:
    if number == signal.SIGALRM:
        raise Failure(f"the scenario took over {SECONDS_PER_SCENARIO} s")
    raise KeyboardInterrupt


def problems_in(history: History) -> list[str]:
    problems = []
    for check in CHECKS:
        found = list(check(history))
        problems += [f"{check.__name__}: {problem}" for problem in found[:PROBLEMS_SHOWN_PER_CHECK]]
    # A forgery shows something only in a history that passes without it.
    return problems or unnoticed_forgeries(history)


def run_scenario(scenario: Scenario, home: Path) -> list[str]:
    """Returns what went wrong."""
    history = History()
    signal.alarm(SECONDS_PER_SCENARIO)
    try:
        roll(scenario, home, history)
    except (Failure, OSError) as failure:
        return [str(failure)]
    finally:
        signal.alarm(0)
        (home / "attempts.log").write_text("".join(f"{attempt}\n" for attempt in history.attempts))
    verdicts = Counter(attempt.verdict for attempt in history.attempts)
    print("  answers:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    print(f"  {len(history.kills)} kills, {len(history.approved_at)} approvals, {len(history.events)} events")
    return problems_in(history)


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, interrupt)
    if PRESENT.is_the_release():
        print("The two binaries are the same, so this run tests restarts but no upgrade.")
    has_failed = False
    for name, scenario in chosen_scenarios().items():
        print(name, flush=True)
        home = Path(tempfile.mkdtemp(prefix=f"arrestor-upgrade-{name}-"))
        problems = run_scenario(scenario, home)
        if problems:
            has_failed = True
            print("  FAILED", *problems, f"The servers' logs and attempts.log are in {home}", sep="\n    ")
        else:
            shutil.rmtree(home)
            print(f"  passed {len(CHECKS)} checks, and each found its forgeries")
    return 1 if has_failed else 0


sys.exit(main())
