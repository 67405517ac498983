"""A scenario that leaves one of everything in the database and in a gateway's directory.

The recorder plays it with a released build. The test of public names plays it with the new one.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

from benchmark.processes import wait_for
from deploy.machine import run

from ..agent import Agent
from ..deployment import Deployment, new_site
from ..fleet import FLEET, INSTALL_SETTINGS, SLACK_PATH, key
from ..upstream import Reply, Upstream
from . import administration, approvals, calls, mistakes, outage
from .stage import Stage

# Noon in the middle of a month, far from the moments at which budgets start again. It lies in the past,
# so a test that forgot to shift a clock would fail at once, and not on some later day.
START = datetime(2026, 1, 15, 12, tzinfo=timezone.utc)

STEPS = [
    administration.restore_a_backup,
    administration.edit_resources,
    administration.add_people,
    administration.stop_sessions,
    administration.stop_keys_and_workspaces,
    calls.make_calls,
    calls.be_refused,
    calls.run_away,
    calls.use_up_budgets,
    calls.keep_sealed_values,
    calls.run_a_second_gateway,
    approvals.decide_on_every_plane,
    approvals.leave_open,
    approvals.let_time_out,
    approvals.cancel_a_held_call,
    approvals.open_too_many_approvals,
    mistakes.make_mistakes,
]


@contextmanager
def play(binary: Path, upstream: Upstream) -> Iterator[Stage]:
    """Plays every step but the outage, and leaves the servers running."""
    # One webhook's deliveries stay pending for an hour, and another's fail for good.
    upstream.webhook_replies[SLACK_PATH] = Reply(503, headers=(("Retry-After", "3600"),))
    upstream.webhook_replies["/hooks/pagerduty"] = Reply(400)

    with new_site(binary, START) as site:
        deployment = Deployment(site, run(binary, "keygen"), json.dumps(INSTALL_SETTINGS, indent=1) + "\n")
        deployment.start_flightdeck()
        deployment.admin.post("config/import", FLEET)
        deployment.start_gateway()
        stage = Stage(deployment, upstream, deployment.admin, Agent(deployment.gateway.url, key("acme")))
        for step in STEPS:
            step(stage)
        yield stage


def end_with_an_outage(stage: Stage) -> None:
    """Afterwards the gateway is dead, and Flightdeck runs again with nothing left to do."""
    deployment = stage.deployment
    wait_until_delivered(deployment)
    outage.crash_in_an_outage(stage)
    deployment.start_flightdeck()
    wait_until_delivered(deployment)
    wait_for("the gateway to be missed", lambda: not any(it["live"] for it in stage.admin.items("fleet")))


def wait_until_delivered(deployment: Deployment) -> None:
    due = "SELECT count(*) FROM webhook_deliveries WHERE next_attempt_at < now() + interval '10 minutes'"
    wait_for("the webhooks", lambda: deployment.postgres.sql(due) == ["0"], pause=0.1)
