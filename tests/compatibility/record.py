"""Records what a released build stores and names: python -m tests.compatibility.record BINARY [COMMIT]

It needs PG_BIN and DATEFUDGE_LIBRARY, as the tests do, and a BINARY that has the embedded database.
"""

import argparse
import shutil
import tempfile
from datetime import datetime, timezone
from pathlib import Path

from benchmark.processes import require
from deploy.machine import REPO, run

from . import answers, dev, names, scenario
from .deployment import new_site
from .inventory import missing_kinds
from .recording import HERE, Recording
from .scenario.stage import Stage
from .upstream import serve_upstream


def record(binary: Path, source: Path, recording: Recording) -> None:
    with serve_upstream() as upstream:
        with scenario.play(binary, upstream) as stage:
            public_names = names.of_running_servers(stage)
            scenario.end_with_an_outage(stage)
            public_names |= names.of_events(stage)
            save_deployment(stage, recording)
        public_names |= names.of_files(binary, source)
        unmet = names.documented_but_unmet(source, public_names)
        require(not unmet, f"the scenario must also use {unmet}")
        recording.write_text("names.txt", "".join(f"{name}\n" for name in sorted(public_names)))

        with new_site(binary, scenario.START) as site:
            dev.record(site, recording)


def save_deployment(stage: Stage, recording: Recording) -> None:
    deployment = stage.deployment
    missing = missing_kinds(deployment.postgres)
    require(not missing, f"the scenario must also store {missing}")

    recording.write_text("answers.json", answers.as_text(answers.read_all(stage.admin)))
    recording.write_text("export.jsonl", stage.admin.send("GET", "audit/export").text)
    recording.write_text("checkpoints.json", stage.admin.send("GET", "audit/checkpoint").text)
    webhooks = stage.upstream.received("/hooks/json")
    bodies = [hook.body.decode() for hook in webhooks if hook.json()["type"] == "AUDIT_CHECKPOINT"]
    recording.write_text("webhook-checkpoint.json", bodies[-1])
    deployment.flightdeck.stop()

    recording.write_text("database.sql", deployment.postgres.dump())
    recording.write_text("secrets.env", "".join(f"{name}={it}\n" for name, it in deployment.secrets.items()))
    recording.write_text("config.json", deployment.config_file.read_text())
    recording.write_json("held.json", stage.held)
    shutil.copytree(deployment.gateway_directory, recording.path("gateway"))
    times = {
        "list confirmed": (deployment.gateway_directory / "revocations.v1").stat().st_mtime,
        "ended": deployment.site.clock.now(),
    }
    recording.write_json("times.json", {name: as_text(seconds) for name, seconds in times.items()})


def as_text(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, timezone.utc).isoformat(timespec="seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a build of the release")
    parser.add_argument("commit", nargs="?", default="19c4736", help="the commit that it was built from")
    arguments = parser.parse_args()
    commit = run("git", "-C", REPO, "rev-parse", "--verify", f"{arguments.commit}^{{commit}}")[:7]

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        run("git", "-C", REPO, "archive", f"--output={source}/source.tar", commit, "docs", "proto")
        run("tar", "-xf", source / "source.tar", "-C", source)
        draft = source / "recording"
        draft.mkdir()
        record(arguments.binary.resolve(), source, Recording(draft))

        # Only a whole recording replaces the old one.
        shutil.rmtree(HERE / commit, ignore_errors=True)
        shutil.copytree(draft, HERE / commit)
    print(f"Recorded {commit}")


if __name__ == "__main__":
    main()
