"""What happened in one scenario, as callers, operators, the upstream and the audit saw it.

Every time is from `time.monotonic` in this one process, so any two can be compared.
"""

from dataclasses import dataclass, field
from typing import Any

from .calls import Call

NEVER = float("inf")


@dataclass
class Process:
    """One replica, from a start to the following stop."""

    replica: str
    build: str
    started_at: float
    stopped_at: float = NEVER


@dataclass
class Attempt:
    """One request for a call, and its answer."""

    call: Call
    gateway: str
    trace_id: str
    sent_at: float
    answered_at: float
    verdict: str

    def __str__(self) -> str:
        call = self.call
        return (
            f"{self.sent_at:.3f} to {self.answered_at:.3f}, {self.gateway}: {self.verdict}"
            f" ({call.route.value} in {call.session}, {call.marker}, trace {self.trace_id})"
        )


@dataclass
class Kill:
    session: str
    # The Flightdeck that took it, or None for an auto-kill.
    flightdeck: str | None
    asked_at: float
    # When Flightdeck said that all gateways had it or, for an auto-kill, when all had refused a call.
    confirmed_at: float = NEVER
    revival_asked_at: float = NEVER
    revival_confirmed_at: float = NEVER


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    # The upstream's own record: a call's marker and the time, for each request that it received.
    received: list[tuple[str, float]] = field(default_factory=list)
    gateway_processes: list[Process] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    # By session, since each held call has one to itself.
    approved_at: dict[str, float] = field(default_factory=dict)
    # Signed answers of `audit/checkpoint`, taken after each step.
    checkpoints: list[str] = field(default_factory=list)
    # One from the present build, after the upgrade, and one from the release, at the very end.
    exports: list[str] = field(default_factory=list)
    # Those of the last export.
    events: list[dict[str, Any]] = field(default_factory=list)
    verify_key: str = ""
