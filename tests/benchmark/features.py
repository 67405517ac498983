"""What matching by progress, redaction and streaming cost."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .deployment import deploy
from .measure import cpu_per_call, governed, interleave, plain, require_findings
from .payloads import STREAMED_WORDS, stream_events
from .plan import Bench
from .processes import require
from .proofs import (
    answer_text,
    require_pricing,
    require_progress_matching,
    require_redacted_answer,
    require_redacted_request,
)
from .report import Row
from .traffic import STREAMING, Route

BY_PROGRESS = {"agentic.loop-detection.match": "progress"}
REDACTING = {"pii.action": "redact"}


def features(bench: Bench) -> Iterator[Row]:
    rig, tools, chats = bench.rig, bench.traffic, replace(bench.traffic, route=Route.CHAT)
    with (
        deploy(rig, "featureless") as base,
        deploy(rig, "progress", settings=BY_PROGRESS) as by_progress,
        deploy(rig, "redacting", settings=REDACTING) as redacting,
    ):
        require_progress_matching(by_progress.gateway)
        for traffic in (tools, chats):
            require_redacted_request(rig, redacting.gateway, traffic)
            require_redacted_answer(redacting.gateway, traffic)
        cases = {
            "tools": (base, tools),
            "tools by progress": (by_progress, tools),
            "tools redacted": (redacting, tools),
            "models": (base, chats),
            "models redacted": (redacting, chats),
        }
        tool, progress, redacted_tool, model, redacted_model = cpu_per_call(
            rig, bench.plan.rounds, bench.plan.seconds, cases
        )
        require_findings(redacting)
    yield Row("Gateway CPU per tool call, `match: progress`", "µs", progress, tool)
    yield Row("Gateway CPU per tool call, PII redacted both ways", "µs", redacted_tool, tool)
    yield Row("Gateway CPU per model call, PII redacted both ways", "µs", redacted_model, model)


def streams(bench: Bench) -> Iterator[Row]:
    rig, seconds = bench.rig, bench.plan.stream_seconds
    traffic = replace(bench.traffic, route=Route.CHAT, upstream=STREAMING)
    with (
        deploy(rig, "streams") as base,
        deploy(rig, "redacted_streams", settings=REDACTING) as redacting,
        rig.start_proxy("unbuffered", rig.streamer, buffering="off") as proxy,
    ):
        for server in (proxy, base.gateway):
            require(answer_text(server, traffic).split() == STREAMED_WORDS, "a stream lost words")
        require_pricing(base.gateway, traffic)
        require_redacted_answer(redacting.gateway, traffic)
        runs = {
            "nginx": partial(plain, proxy, traffic, seconds),
            "Arrestor": partial(governed, rig, base, traffic, seconds),
            "redacted": partial(governed, rig, redacting, traffic, seconds),
        }
        nginx, arrestor, redacted = (s.cpu_us for s in interleave(rig, bench.plan.rounds, runs).values())
        require_findings(redacting)
    events = len(stream_events())
    yield Row(f"Gateway CPU per stream of {events} events, against nginx", "µs", arrestor, nginx)
    yield Row("Gateway CPU per streamed event, against nginx", "µs", arrestor / events, nginx / events)
    yield Row("Gateway CPU per stream, PII redacted both ways, against none", "µs", redacted, arrestor)
