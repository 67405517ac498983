"""How much each section does, and what the sections share."""

from dataclasses import dataclass
from functools import cached_property

from .deployment import Deployment, deploy
from .measure import warm
from .rig import Rig
from .traffic import Traffic


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: int
    sustained_seconds: int
    # At one connection, where only the median is wanted.
    latency_seconds: int
    # Streams that are cut off at the end would weigh on a shorter run.
    stream_seconds: int
    paced_seconds: int
    sessions: int
    kills: int
    held_calls: int
    records: int
    timed_kills: int
    leader_crashes: int
    lost_majorities: int
    stored_calls: int
    light_load_seconds: int
    # The least number of kills, and of approvals, that are timed under each load.
    urgent_requests: int
    retention_seconds: int
    # The smaller of the two histories.
    history_calls: int


FULL = Plan(
    rounds=3,
    seconds=3,
    sustained_seconds=10,
    latency_seconds=1,
    stream_seconds=5,
    paced_seconds=2,
    sessions=10_000,
    kills=100_000,
    held_calls=10_000,
    records=300_000,
    timed_kills=200,
    leader_crashes=5,
    lost_majorities=3,
    stored_calls=300_000,
    light_load_seconds=25,
    urgent_requests=400,
    retention_seconds=240,
    history_calls=1_000_000,
)
QUICK = Plan(
    rounds=1,
    seconds=1,
    sustained_seconds=2,
    latency_seconds=1,
    stream_seconds=2,
    paced_seconds=1,
    sessions=500,
    kills=5_000,
    held_calls=500,
    records=20_000,
    timed_kills=30,
    leader_crashes=1,
    lost_majorities=2,
    stored_calls=3_000,
    light_load_seconds=2,
    urgent_requests=10,
    retention_seconds=24,
    history_calls=2_000,
)


@dataclass
class Bench:
    rig: Rig
    plan: Plan

    @property
    def traffic(self) -> Traffic:
        return Traffic(sessions=self.plan.sessions)

    @cached_property
    def main(self) -> Deployment:
        """Outlives a section, so that `audit verify` gets the chain that the timed runs wrote."""
        deployment = self.rig.stack.enter_context(deploy(self.rig, "main"))
        warm(self.rig, deployment, self.traffic)
        return deployment
