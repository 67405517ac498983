"""The speed and memory of `audit verify`, on real exports."""

import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from statistics import median

from .deployment import BINARY, EVENTS_PER_CALL, Deployment
from .fleet import WORKSPACE
from .measure import governed
from .plan import Bench
from .processes import ENVIRONMENT, memory_mb, require, run
from .report import Row

SMALL_EXPORT_CALLS = 500


def export(deployment: Deployment, name: str, *flags: str) -> Path:
    path, url = deployment.home / f"{name}.jsonl", deployment.flightdeck.url
    command = [BINARY, "audit", "export", f"--url={url}", f"--workspace={WORKSPACE}", *flags]
    variables = {**ENVIRONMENT, "ARRESTOR_TOKEN": deployment.keys["ARRESTOR_OWNER_TOKEN"]}
    with path.open("wb") as file:
        require(subprocess.run(command, stdout=file, env=variables).returncode == 0, "the export failed")
    return path


def verifier(deployment: Deployment) -> list[str]:
    return [BINARY, "audit", "verify", f"--verify-key={deployment.keys['ARRESTOR_VERIFY_KEY']}"]


def timed(deployment: Deployment, path: Path) -> tuple[int, float]:
    """Returns how many records were verified, and in how many seconds."""
    started = time.monotonic()
    output = run(*verifier(deployment), path)
    return int(re.findall(r"Records: (\d+)", output)[0]), time.monotonic() - started


def peak_mb(deployment: Deployment, path: Path) -> float:
    """Reads the peak while a pipe keeps the verifier alive, because `wait4` would count Python's too."""
    command = [*verifier(deployment), "/dev/stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stdin
        with path.open("rb") as file:
            shutil.copyfileobj(file, process.stdin)
        process.stdin.flush()
        time.sleep(0.3)
        peak = memory_mb(process.pid, "VmHWM")
    require(process.returncode == 0, f"{path.name} did not verify")
    return peak


def verify(bench: Bench) -> Iterator[Row]:
    rig, deployment = bench.rig, bench.main
    if (missing := bench.plan.records // EVENTS_PER_CALL - deployment.calls()) > SMALL_EXPORT_CALLS:
        governed(rig, deployment, bench.traffic, seconds=120, calls=missing)
    since = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    governed(rig, deployment, bench.traffic, seconds=120, calls=SMALL_EXPORT_CALLS)
    small, large = export(deployment, "small", f"--from={since}"), export(deployment, "large")

    rig.settle()
    runs = [timed(deployment, large) for _ in range(bench.plan.rounds)]
    records, few = runs[0][0], timed(deployment, small)[0]
    require(records >= EVENTS_PER_CALL * deployment.calls(), f"the export has only {records} records")
    rate, size_mb = records / median(seconds for _, seconds in runs), large.stat().st_size / 1e6
    yield Row(
        f"`audit verify`, {records:,} records in {size_mb:,.0f} MB", "records/s", rate, at_least=200_000
    )
    peaks = (peak_mb(deployment, large), peak_mb(deployment, small))
    yield Row(f"`audit verify` peak memory, against {few:,} records", "MB", *peaks, at_most=1.2)
    large.unlink()
