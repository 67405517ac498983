"""Invents a month of calls, as the lines that a gateway would have written to its spool."""

import random
import time
from collections.abc import Iterator
from functools import lru_cache
from uuid import UUID

from .fleet import DENIAL, DOLLARS_PER_MILLION_TOKENS, WORKSPACE

DAYS = 30
ENDS_SECONDS_AGO = 600
CALLS_PER_SESSION = 10
# So many sessions take turns, and then the next ones begin.
SESSIONS_AT_ONCE = 50
CALLS_PER_GROUP = CALLS_PER_SESSION * SESSIONS_AT_ONCE
# Each is a server and a tool, or a provider and a model.
TOOLS = [
    (server, f"{verb}_{noun}")
    for server, nouns in {
        "billing": ["invoice", "payment"],
        "support": ["ticket", "customer"],
        "wiki": ["page"],
    }.items()
    for noun in nouns
    for verb in ("get", "list", "create", "update")
]
MODELS = [("openai", "gpt-large"), ("openai", "gpt-small")]
KEYS = [f"team-{name}" for name in ("sales", "finance", "research", "platform", "legal")]
MODEL_SHARE, ERROR_SHARE = 0.3, 0.01
CALLS_PER_REFUSAL = 1000
COMMON_CODE = "mcp_policy_denied"

# These occur only in the very first session.
RARE_SESSION = "7c9e6679-7425-40de-944b-e07fc1f90ae7"
RARE_KEY, RARE_TOOL, RARE_CODE = "night-auditor", "rotate_certificate", "mcp_pii_blocked"
RARE_TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@lru_cache(maxsize=4)
def whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def timestamp(us: int) -> str:
    return f"{whole_second(us // 1_000_000)}.{us % 1_000_000:06d}Z"


def uuid7(us: int, digits: str) -> str:
    """`digits` are 18 random hexadecimal digits."""
    ms = f"{us // 1000:012x}"
    return f"{ms[:8]}-{ms[8:]}-7{digits[:3]}-a{digits[3:6]}-{digits[6:18]}"


def line(kind: str, us: int, caller: str, data: str) -> str:
    return f'{{"type":"{kind}","timestamp":"{timestamp(us)}",{caller},"data":{{{data}}}}}\n'


class PastCalls:
    """`count` calls at an even pace. Each has a number, from 0."""

    def __init__(self, count: int) -> None:
        span_us = DAYS * 86_400 * 1_000_000
        self.first_us = int((time.time() - ENDS_SECONDS_AGO) * 1e6) - span_us
        self.gap_us = span_us // count
        self.random = random.Random(0)
        self.rare_call_id = uuid7(self.first_us, RARE_TRACE[::-1])

    def time_of(self, number: int) -> str:
        """No later than the call's start, and after the end of the call before."""
        return timestamp(self.first_us + number * self.gap_us)

    def lines(self, numbers: range) -> Iterator[str]:
        """`numbers` must begin and end with a group of sessions."""
        for first in numbers[::CALLS_PER_GROUP]:
            sessions = [self._new_session() for _ in range(SESSIONS_AT_ONCE)]
            if first == 0:
                sessions[0] = (RARE_SESSION, RARE_KEY)
            for number in range(first, first + CALLS_PER_GROUP):
                yield from self._call(number, *sessions[number % SESSIONS_AT_ONCE])

    def _new_session(self) -> tuple[str, str]:
        return str(UUID(int=self.random.getrandbits(128), version=4)), self.random.choice(KEYS)

    def _call(self, number: int, session: str, key: str) -> tuple[str, ...]:
        chance, digits = self.random.random, self.random.randbytes(89).hex()
        arguments, result, trace = digits[:64], digits[64:128], digits[128:160]
        # A call ends before the next begins, so that the lines are in the order of their times.
        start_us = self.first_us + number * self.gap_us + int(chance() * 50_000)
        latency_us = int(chance() * 200_000)
        call_id, code = uuid7(start_us, digits[160:]), ""
        is_model = chance() < MODEL_SHARE
        server, tool = self.random.choice(MODELS if is_model else TOOLS)

        if number == 0:
            is_model, server, tool = False, TOOLS[0][0], RARE_TOOL
            call_id, trace = self.rare_call_id, RARE_TRACE
        elif number == SESSIONS_AT_ONCE:
            is_model, (server, tool), code = False, TOOLS[0], RARE_CODE
        elif number % CALLS_PER_REFUSAL == 1:
            is_model, (server, tool), code = False, self.random.choice(TOOLS), COMMON_CODE

        caller = (
            f'"workspaceId":"{WORKSPACE}","sessionId":"{session}","keyName":"{key}",'
            f'"traceId":"{trace}","gateway":"gateway-0"'
        )
        plane, kind = ("llm", "LLM_CALL") if is_model else ("mcp", "MCP_TOOL")
        call = f'"callId":"{call_id}","plane":"{plane}","serverId":"{server}","toolName":"{tool}"'
        intent = f'{call},"argumentsDigest":"{arguments}"'
        if code:
            refusal = f'{intent},"status":403,"latencyMs":0,"code":"{code}","reason":"{DENIAL}"'
            return (line("MCP_TOOL_DENIED", start_us, caller, refusal),)

        outcome = f'{call},"outcome":"{"error" if chance() < ERROR_SHARE else "success"}"'
        ending = f'"status":200,"latencyMs":{latency_us // 1000}'
        if is_model:
            data = f'{outcome},{ending},"usage":{self._usage()}'
        else:
            data = f'{outcome},"resultDigest":"{result}",{ending}'
        return (
            line(f"{kind}_INTENT", start_us, caller, intent),
            line(f"{kind}_RESULT", start_us + latency_us, caller, data),
        )

    def _usage(self) -> str:
        read, written = 100 + self.random.getrandbits(12), 10 + self.random.getrandbits(9)
        prices = DOLLARS_PER_MILLION_TOKENS
        cost = (read * prices["input"] + written * prices["output"]) / 1e6
        return (
            f'{{"inputTokens":{read},"outputTokens":{written},"cacheReadTokens":0,"cacheWriteTokens":0,'
            f'"costUsd":{cost},"estimated":false}}'
        )
