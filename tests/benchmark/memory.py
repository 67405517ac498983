"""The gateway's resident memory, each time on a new deployment."""

import http.client
import resource
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from .client import metric
from .deployment import Deployment, deploy
from .measure import admitted
from .plan import Bench
from .processes import memory_mb, require, wait_for
from .report import Row
from .traffic import HELD_TOOL, KEY, Route, Traffic

CALLS_PER_SESSION = 20
LARGE_REQUESTS = 100
LARGE_REQUEST_BYTES = 15_000_000


def resident(deployment: Deployment, state: str, limit_mb: int) -> Row:
    now, peak = (memory_mb(deployment.gateway.pid, field) for field in ("VmRSS", "VmHWM"))
    return Row(f"Gateway memory, {state} (peak: {peak:.0f} MB)", "MB", now, at_most=limit_mb)


def with_held_calls(deployment: Deployment, count: int) -> Row:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    require(limit > count + 100, f"{count} held calls need more open files than the limit of {limit}")
    traffic = Traffic(sessions=count)
    head, body = traffic.head(), traffic.body(HELD_TOOL)
    refused_before = deployment.refusals()

    def all_are_held() -> bool:
        require(deployment.refusals() == refused_before, "a call was refused, not held")
        return metric(deployment.gateway, "mcp_approval_requests_total") == count

    with ExitStack() as stack:
        for session in range(count):
            caller = stack.enter_context(socket.create_connection(("127.0.0.1", deployment.gateway.port), 30))
            caller.sendall((head % session + body).encode())
        wait_for("the approvals to open", all_are_held, seconds=180, pause=0.2)
        # The gateway asks about its holds every second, and that takes memory too.
        time.sleep(3)
        row = resident(deployment, f"{count:,} held 1 KB calls", 250)
        # The sockets would not show it, because a held call streams notices while it waits.
        held = metric(deployment.gateway, "arrestor_held_calls")
        require(held == count, f"{held} calls are still held, not {count}")
        return row


def send_until_admitted(deployment: Deployment, traffic: Traffic, body: bytes) -> None:
    """Sends one request, and again whenever the gateway says that it is busy."""
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", deployment.gateway.port, timeout=120)
        connection.request("POST", traffic.path, body, {"Authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        if "gateway_busy" not in text:
            require(response.status == 200, f"a large request was answered {response.status}: {text}")
            return
        time.sleep(int(response.headers["Retry-After"]))


def with_large_requests(deployment: Deployment, route: Route) -> Iterator[Row]:
    traffic = Traffic(route, body_bytes=LARGE_REQUEST_BYTES)
    body = traffic.body().encode()
    with ThreadPoolExecutor(LARGE_REQUESTS) as pool:
        senders = [pool.submit(send_until_admitted, deployment, traffic, body) for _ in range(LARGE_REQUESTS)]
        for sender in senders:
            sender.result()
    require(deployment.successes() >= LARGE_REQUESTS, "not every large request was admitted")

    state = f"{LARGE_REQUESTS} {route.name.lower()} requests of 15 MB at once"
    yield Row(f"Gateway peak memory, {state}", "MB", memory_mb(deployment.gateway.pid, "VmHWM"), at_most=1000)
    time.sleep(15)
    yield resident(deployment, f"15 s after {state}", 100)


def memory(bench: Bench) -> Iterator[Row]:
    with deploy(bench.rig, "idle") as deployment:
        time.sleep(2)
        yield resident(deployment, "idle", 40)
    for route in Route:
        with deploy(bench.rig, f"large_{route.name.lower()}") as deployment:
            yield from with_large_requests(deployment, route)
    with deploy(bench.rig, "held") as deployment:
        yield with_held_calls(deployment, bench.plan.held_calls)
    # Storing the rest of this spool would take minutes, so it goes with its deployment.
    with deploy(bench.rig, "histories") as deployment:
        sessions = 10 * bench.plan.sessions
        admitted(deployment, Traffic(sessions=sessions), seconds=480, calls=sessions * CALLS_PER_SESSION)
        yield resident(deployment, f"{sessions:,} sessions of {CALLS_PER_SESSION} calls", 250)
