"""The sections that time calls."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .deployment import deploy
from .measure import cpu_per_call, governed, interleave, plain
from .plan import Bench
from .report import Row
from .traffic import Route


def cost(bench: Bench) -> Iterator[Row]:
    rig, seconds, many = bench.rig, bench.plan.seconds, bench.traffic
    one = replace(many, connections=1)
    runs = {
        "direct, 1": partial(plain, rig.upstream, one, seconds),
        "nginx, 1": partial(plain, rig.proxy, one, seconds),
        "Arrestor, 1": partial(governed, rig, bench.main, one, seconds),
        "direct": partial(plain, rig.upstream, many, seconds),
        "nginx": partial(plain, rig.proxy, many, seconds),
        "Arrestor": partial(governed, rig, bench.main, many, seconds),
        "REST": partial(governed, rig, bench.main, replace(many, route=Route.REST), seconds),
    }
    direct_1, nginx_1, native_1, direct, nginx, native, rest = interleave(
        rig, bench.plan.rounds, runs
    ).values()
    yield Row("Gateway CPU per call, 32 connections", "µs", native.cpu_us, nginx.cpu_us, at_most=2)
    yield Row("Gateway CPU per REST call, 32 connections", "µs", rest.cpu_us, nginx.cpu_us, at_most=2)
    yield Row("Gateway CPU per call, 1 connection", "µs", native_1.cpu_us, nginx_1.cpu_us)
    yield Row(
        f"Added median latency, 1 connection (direct: {direct_1.median_us:.0f} µs)",
        "µs",
        native_1.median_us - direct_1.median_us,
        nginx_1.median_us - direct_1.median_us,
        at_most=2,
    )
    yield Row(f"Calls answered, 32 connections (direct: {direct.rate:,.0f}/s)", "/s", native.rate, nginx.rate)


def sustained(bench: Bench) -> Iterator[Row]:
    rig, plan = bench.rig, bench.plan
    runs = {
        "nginx": partial(plain, rig.proxy, bench.traffic, plan.seconds),
        "Arrestor": partial(governed, rig, bench.main, bench.traffic, plan.sustained_seconds),
    }
    nginx, arrestor = interleave(rig, plan.rounds, runs).values()
    yield Row("Sustained calls, every event stored", "/s", arrestor.stored_rate, nginx.rate, at_least=0.2)
    yield Row("Sustained: gateway CPU per call", "µs", arrestor.cpu_us)
    yield Row("Sustained: Flightdeck CPU per call", "µs", arrestor.flightdeck_us)
    yield Row("Sustained: Postgres CPU per call", "µs", arrestor.postgres_us)


def scaling(bench: Bench) -> Iterator[Row]:
    rig, plan, usual = bench.rig, bench.plan, bench.traffic
    crowd, bulky = (
        replace(usual, sessions=10 * usual.sessions),
        replace(usual, body_bytes=10 * usual.body_bytes),
    )
    # Kills and sessions stay in a gateway, so the base needs one that has seen neither.
    with (
        deploy(rig, "base") as unburdened,
        deploy(rig, "kills", plan.kills) as with_kills,
        deploy(rig, "sessions") as crowded,
    ):
        cases = {
            "base": (unburdened, usual),
            "kills": (with_kills, usual),
            "sessions": (crowded, crowd),
            "body": (unburdened, bulky),
        }
        base, kills, sessions, body = cpu_per_call(rig, plan.rounds, plan.seconds, cases)
        with_kills.require_kills(plan.kills)
    yield Row(f"Gateway CPU per call, {plan.kills:,} active kills", "µs", kills, base, at_most=1.2)
    yield Row(f"Gateway CPU per call, {crowd.sessions:,} sessions", "µs", sessions, base, at_most=1.2)
    per_byte = (body * 1000 / bulky.body_bytes, base * 1000 / usual.body_bytes)
    yield Row("Gateway CPU per request byte, 10 KB bodies", "ns", *per_byte, at_most=1.2)
