"""The cost of a model call, against nginx and LiteLLM."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from . import litellm
from .measure import Sample, governed, interleave, plain, warm
from .plan import Bench
from .proofs import require_pricing
from .report import Row
from .traffic import Route, Traffic, send

# LiteLLM imports much of its code during a worker's first calls.
WARMING_CALLS = 300


def models(bench: Bench) -> Iterator[Row]:
    rig, plan, many = bench.rig, bench.plan, replace(bench.traffic, route=Route.CHAT)
    one = replace(many, connections=1)
    warm(rig, bench.main, many)
    require_pricing(bench.main.gateway, many)
    with litellm.start_litellm(rig) as rival:
        send(rival.port, many, seconds=120, calls=WARMING_CALLS)
        rival.settle(seconds=10)

        def rival_run(traffic: Traffic, seconds: int) -> Sample:
            sample = plain(rival, traffic, seconds)
            # It works on after wrk has left, which would slow the next run.
            rival.settle(seconds=10)
            return sample

        runs = {
            "direct, 1": partial(plain, rig.upstream, one, plan.latency_seconds),
            "nginx, 1": partial(plain, rig.proxy, one, plan.latency_seconds),
            "Arrestor, 1": partial(governed, rig, bench.main, one, plan.latency_seconds),
            "LiteLLM, 1": partial(rival_run, one, plan.seconds),
            "nginx": partial(plain, rig.proxy, many, plan.seconds),
            "Arrestor": partial(governed, rig, bench.main, many, plan.sustained_seconds),
            "LiteLLM": partial(rival_run, many, plan.sustained_seconds),
        }
        samples = interleave(rig, plan.rounds, runs)

    def added_us(name: str) -> float:
        return samples[f"{name}, 1"].median_us - samples["direct, 1"].median_us

    def against(name: str, title: str, at_most: float | None, at_least: float | None) -> Iterator[Row]:
        ours, theirs, calls = samples["Arrestor"], samples[name], f"Model calls against {title}"
        yield Row(f"{calls}: CPU per call, 32 connections", "µs", ours.cpu_us, theirs.cpu_us, at_most)
        latencies = added_us("Arrestor"), added_us(name)
        yield Row(f"{calls}: added median latency, 1 connection", "µs", *latencies, at_most)
        rates = ours.stored_rate, theirs.rate
        yield Row(f"{calls}: sustained, every event stored", "/s", *rates, at_least=at_least)

    yield from against("nginx", "nginx", at_most=2, at_least=0.2)
    yield from against("LiteLLM", f"LiteLLM {litellm.version()}", at_most=None, at_least=None)
    yield Row("Model calls: Flightdeck CPU per call", "µs", samples["Arrestor"].flightdeck_us)
    yield Row("Model calls: Postgres CPU per call", "µs", samples["Arrestor"].postgres_us)
