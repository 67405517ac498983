"""What it costs to call with a JWT that the gateway has seen before, in place of a key."""

from collections.abc import Iterator
from dataclasses import replace

from .client import send_one
from .deployment import deploy
from .issuer import Issuer, start_issuer
from .measure import cpu_per_call
from .plan import Bench
from .processes import Server, require
from .report import Row
from .traffic import Route, Traffic

# The target is close to the machine's noise, so the two take many short turns on one gateway.
ROUNDS_FACTOR = 12
SECONDS_PER_ROUND = 1


def require_token_checks(gateway: Server, issuer: Issuer, token: str) -> None:
    """The timed token must pass, and one with a wrong signature or a wrong claim must not."""
    content = token.rpartition(".")[0]
    other_signature = issuer.new_token().rpartition(".")[2]
    probes = [
        ("the timed token", token, 200),
        ("a token with another's signature", f"{content}.{other_signature}", 401),
        ("a token of another group", issuer.new_token(group="visitors"), 401),
    ]
    for what, credential, expected in probes:
        status, text = send_one(gateway, Traffic(Route.REST, credential=credential))
        require(status == expected, f"{what} was answered {status}: {text}")


def tokens(bench: Bench) -> Iterator[Row]:
    rig, plan = bench.rig, bench.plan
    with start_issuer(rig) as issuer, deploy(rig, "tokens", issuers=[issuer.entry()]) as deployment:
        token = issuer.new_token()
        cases = {
            "key": (deployment, bench.traffic),
            "JWT": (deployment, replace(bench.traffic, credential=token)),
        }
        with_key, with_token = cpu_per_call(rig, ROUNDS_FACTOR * plan.rounds, SECONDS_PER_ROUND, cases)
        # Last, because a 401 counts as a refusal but has no audit event, which a timed run would wait for.
        require_token_checks(deployment.gateway, issuer, token)
    measure = f"Gateway CPU per tool call with a cached JWT of {len(token):,} bytes, against a key"
    yield Row(measure, "µs", with_token, with_key, at_most=1.1)
