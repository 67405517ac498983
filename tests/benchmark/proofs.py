"""Probes which show that a gateway does the work that its timed runs are said to include."""

import math
from dataclasses import replace

from .client import new_name, send_one, total
from .fleet import DENIAL, DOLLARS_PER_MILLION_TOKENS, HIGHEST_LIMIT
from .payloads import PII, USAGE, streamed_text
from .processes import Server, require, wait_for
from .rig import Rig
from .traffic import RECORDED, STREAMING, Route, Traffic

# The verdicts on a session that keeps repeating itself.
EXACT = [200, 200, 200, 200, 429]


def answer_text(server: Server, traffic: Traffic) -> str:
    status, text = send_one(server, traffic)
    require(status == 200, f"{traffic.path} was answered {status}: {text}")
    return streamed_text(text) if traffic.upstream == STREAMING else text


def require_policies(gateway: Server) -> None:
    """Only the argument differs from a timed call. A condition that failed would not give the message."""
    for route in Route:
        status, text = send_one(gateway, Traffic(route, limit=HIGHEST_LIMIT + 1))
        require("policy_denied" in text and DENIAL in text, f"no policy refused {route}: {status} {text}")


def require_pricing(gateway: Server, traffic: Traffic) -> None:
    """An estimate, in place of the usage that the upstream reports, would come to another sum."""
    prices = DOLLARS_PER_MILLION_TOKENS
    cost = (USAGE["prompt_tokens"] * prices["input"] + USAGE["completion_tokens"] * prices["output"]) / 1e6

    def spent() -> float:
        return total(gateway, "arrestor_model_cost_usd_total")

    expected = spent() + cost
    answer_text(gateway, traffic)
    wait_for(f"a call to cost ${cost}", lambda: math.isclose(spent(), expected, abs_tol=1e-6), seconds=5)


def require_progress_matching(gateway: Server) -> None:
    """Under `match: tool`, both sessions would be refused."""

    def verdicts(limits: list[int]) -> list[int]:
        session = new_name()
        return [send_one(gateway, Traffic(Route.REST, limit=limit), session)[0] for limit in limits]

    changing, same = verdicts([1, 2, 3, 4, 5]), verdicts([1, 1, 1, 1, 1])
    require(set(changing) == {200} and same == EXACT, f"changing calls got {changing}, and a loop {same}")


def require_masked(what: str, text: str) -> None:
    for kind, value in PII.items():
        require(f"[REDACTED:{kind}]" in text and value not in text, f"{what} kept its {kind}: {text}")


def require_redacted_answer(gateway: Server, traffic: Traffic) -> None:
    require_masked("an answer", answer_text(gateway, traffic))


def require_redacted_request(rig: Rig, gateway: Server, traffic: Traffic) -> None:
    before = len(rig.received())
    answer_text(gateway, replace(traffic, upstream=RECORDED))
    wait_for("the upstream to record a request", lambda: len(rig.received()) > before, seconds=5)
    require_masked("a request", rig.received()[-1])
