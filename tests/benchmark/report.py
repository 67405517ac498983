"""The table of results, and the machine that they came from."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from .deployment import BINARY
from .processes import run
from .rig import CORES, POSTGRES_SETTINGS, Rig

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Row:
    """A target bounds the ratio of `value` to `base`, or without a base the value itself."""

    measure: str
    unit: str
    value: float
    base: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    def amount(self, number: float) -> str:
        return f"{number:,.{0 if abs(number) >= 100 else 1}f} {self.unit}"

    def __str__(self) -> str:
        base = ratio = target = verdict = ""
        judged = self.value
        if self.base is not None:
            # Noise can leave an added latency at zero or below, and then nothing is met.
            judged = self.value / self.base if self.base > 0 else float("nan")
            base, ratio = self.amount(self.base), f"{judged:.{3 if judged < 0.1 else 2}f}{TIMES}"
        unit = f" {self.unit}" if self.base is None else TIMES
        if self.at_most is not None:
            target, verdict = f"≤ {self.at_most:,}{unit}", "met" if judged <= self.at_most else "MISSED"
        if self.at_least is not None:
            target, verdict = f"≥ {self.at_least:,}{unit}", "met" if judged >= self.at_least else "MISSED"
        return f"| {self.measure} | {self.amount(self.value)} | {base} | {ratio} | {target} | {verdict} |"


def table(rows: list[Row]) -> str:
    head = [
        "| Measure | Arrestor | nginx, LiteLLM or base | Ratio | Target | Result |",
        "|---|--:|--:|--:|---|---|",
    ]
    return "\n".join([*head, *map(str, rows)])


def machine(rig: Rig) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gb = int(Path("/proc/meminfo").read_text().split()[1]) * 1024 / 1e9
    # On tmpfs, fsync would cost nothing.
    filesystem = run("df", "--output=fstype", rig.directory).split()[-1]
    durability = [f"{name}={rig.sql(f'SHOW {name}')}" for name in ("fsync", "synchronous_commit")]
    return (
        f"- Machine: {model[1] if model else platform.machine()}, {CORES} cores, {memory_gb:.0f} GB, "
        f"Linux {platform.release()}, data on {filesystem}\n"
        f"- Programs: {run(BINARY, '--version')}, {run('nginx', '-v').split()[-1]}, "
        f"wrk {run('wrk', '--version', check=False).split()[1]}, "
        f"Redis {run('redis-server', '--version').split()[2].removeprefix('v=')}\n"
        f"- Postgres {rig.sql('SHOW server_version').split()[0]}: {', '.join(durability + POSTGRES_SETTINGS)}"
    )
