"""One scenario: every replica is upgraded in turn, and then rolled back in the opposite order."""

import itertools
import json
import time
from contextlib import ExitStack
from pathlib import Path

from benchmark.processes import wait_for

from .agents import Agents
from .approvals import Reviewers
from .budgets import BudgetedSession
from .fleet import Fleet
from .history import History
from .kills import Kills
from .open_calls import HeldCalls, RunningCalls, UnclaimedGrant
from .options import Scenario
from .pauses import pause_and_resume
from .replicas import PRESENT, RELEASED, Build, Replica
from .traffic import steady_traffic
from .upstream import Upstream, start_upstream


def roll(scenario: Scenario, home: Path, history: History) -> None:
    """Fills `history`, for the checks to judge. Raises `Failure` only if the roll cannot go on."""
    with ExitStack() as cleanup:
        upstream = cleanup.enter_context(start_upstream(history))
        fleet = Fleet(home, cleanup, scenario.uses_redis)
        fleet.start_release(upstream.url)
        fleet.await_current_gateways()
        if scenario.gateways_first:
            order = fleet.gateways + fleet.flightdecks
        else:
            order = fleet.flightdecks + fleet.gateways

        steps = Steps(fleet, upstream, history)
        with steady_traffic(steps.agents, steps.reviewers, history):
            steps.kills.await_shared_history()
            for replica in order:
                steps.replace(replica, PRESENT)
            if scenario.awaits_new_format:
                wait_for("the storage to switch by itself", lambda: fleet.count_blocks() > 50, seconds=120)
            history.exports.append(fleet.download("audit/export", fleet.flightdecks[0]))
            for replica in reversed(order):
                steps.replace(replica, RELEASED)
                # A replica of the present build converts them while one of the release runs beside it.
                if replica in fleet.flightdecks:
                    wait_for("the blocks to become rows", lambda: fleet.count_blocks() == 0)
        collect_evidence(fleet, history)


class Steps:
    def __init__(self, fleet: Fleet, upstream: Upstream, history: History) -> None:
        self._fleet = fleet
        self._upstream = upstream
        self._history = history
        self._gateways_in_turn = itertools.cycle(fleet.gateways)
        self.agents = Agents(fleet.gateway_balancer, history)
        self.reviewers = Reviewers(fleet, history)
        self.kills = Kills(fleet, self.agents, history)

    def replace(self, replica: Replica, build: Build) -> None:
        """Replaces one replica as docs/upgrades.md says, with work of every kind left open across it."""
        fleet = self._fleet
        started_at = time.monotonic()
        is_gateway = replica in fleet.gateways
        balancer = fleet.gateway_balancer if is_gateway else fleet.flightdeck_balancer
        # The gateway that has the open work.
        gateway = replica if is_gateway else next(self._gateways_in_turn)

        # Before the stop.
        with balancer.drained(replica):
            held = HeldCalls(self.agents, self.reviewers, gateway)
            grant = UnclaimedGrant(self.agents, self.reviewers, gateway) if is_gateway else None
            running = RunningCalls(self.agents, self._upstream, gateway)
            budget = BudgetedSession(fleet, self.agents, gateway)
            budget.spend_half()
            # Last, so that the gateway may not have reported it when the replica stops.
            auto_kill = self.kills.loop_on(gateway)
            replica.begin_stop()
        running.finish()
        replica.await_exit()

        # While it is down.
        for flightdeck in fleet.running_flightdecks():
            self.kills.kill_new_session(flightdeck)

        # After the start.
        if is_gateway:
            self._start_gateway(replica, build)
        else:
            replica.start(build)
        fleet.await_current_gateways()
        self.kills.await_auto_kill(auto_kill)
        self.kills.kill(held.doomed_session, fleet.flightdecks[0] if is_gateway else replica)
        held.approve(fleet.flightdecks)
        if grant:
            grant.approve_and_retry()
        budget.overspend()
        self._kill_and_revive(gateway)
        if all(one.processes[-1].build == PRESENT.name for one in fleet.flightdecks):
            pause_and_resume(fleet)

        # Gateways of two builds may form separate groups, but those of one build must come together.
        if len({one.processes[-1].build for one in fleet.gateways}) == 1:
            self.kills.await_shared_history()
        for flightdeck in fleet.flightdecks:
            self._history.checkpoints.append(fleet.download("audit/checkpoint", flightdeck))
        print(
            f"  {replica.name} runs the {build.name} build ({time.monotonic() - started_at:.1f} s)",
            flush=True,
        )

    def _start_gateway(self, gateway: Replica, build: Build) -> None:
        """From the moment that it is ready, it must enforce the kills that were made while it was down."""
        if build.is_the_release():
            # The release does not: it is ready on its saved list, a moment before its first poll.
            # That cannot be mended now, so it alone gets no calls until it has caught up.
            with self._fleet.gateway_balancer.drained(gateway):
                gateway.start(build)
                self._fleet.await_current_gateways()
        else:
            gateway.start(build)
        self.kills.call_killed_sessions(gateway)

    def _kill_and_revive(self, gateway: Replica) -> None:
        """Each Flightdeck lifts a fresh kill of the other's, and the oldest kill that still stands."""
        for killer, reviver in itertools.permutations(self._fleet.flightdecks):
            fresh = self.kills.kill_new_session(killer)
            self.kills.revive(fresh, reviver)
            oldest = self.kills.standing()[0]
            self.kills.revive(oldest, reviver)
            # A revival must not shield its session from the next kill.
            self.kills.kill(fresh.session, killer)
        self.kills.await_auto_kill(self.kills.loop_on(gateway))


def collect_evidence(fleet: Fleet, history: History) -> None:
    # A gateway that stops cleanly ships its whole spool.
    for gateway in fleet.gateways:
        gateway.begin_stop()
        gateway.await_exit()
        history.gateway_processes += gateway.processes
    history.verify_key = fleet.keys["ARRESTOR_VERIFY_KEY"]
    history.exports.append(fleet.download("audit/export", fleet.flightdecks[0]))
    lines = [json.loads(line) for line in history.exports[-1].split("\n") if line]
    history.events = [json.loads(line["event"]) for line in lines if "event" in line]
