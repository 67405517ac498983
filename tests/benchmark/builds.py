"""This build against another, side by side, to see what a change has cost."""

import os
from collections.abc import Iterator
from dataclasses import replace

from .deployment import deploy
from .measure import cpu_per_call
from .plan import Bench
from .processes import require
from .report import Row
from .traffic import Route

BASE_BINARY = os.environ.get("ARRESTOR_BASE_BIN")
# The differences are small, so this takes more rounds than the other sections.
ROUNDS_FACTOR = 3


def builds(bench: Bench) -> Iterator[Row]:
    require(BASE_BINARY is not None, "set ARRESTOR_BASE_BIN to the build to compare with")
    rig, plan, many = bench.rig, bench.plan, bench.traffic
    kinds = {
        "native call, 32 connections": many,
        "REST call, 32 connections": replace(many, route=Route.REST),
        "model call, 32 connections": replace(many, route=Route.CHAT),
        "native call, 1 connection": replace(many, connections=1),
    }
    with deploy(rig, "this") as this, deploy(rig, "other", gateway_binary=str(BASE_BINARY)) as other:
        for kind, traffic in kinds.items():
            cases = {f"this build, {kind}": (this, traffic), f"base build, {kind}": (other, traffic)}
            ours, theirs = cpu_per_call(rig, ROUNDS_FACTOR * plan.rounds, plan.seconds, cases)
            yield Row(f"Gateway CPU per {kind}, against the base build", "µs", ours, theirs, at_most=1)
