"""These tests must pass wherever the clone lies, so some are run again from an awkward place."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from .machine import ARRESTOR, REPO, TOOLS


@pytest.fixture(scope="module")
def clone() -> Iterator[Path]:
    """A copy whose path has a space, under /tmp, which a bridge's pod and Compose's balancer both mount."""
    with tempfile.TemporaryDirectory(prefix="a clone ", dir="/tmp") as directory:
        clone = Path(directory)
        for folder in "deploy", "tests/deploy":
            shutil.copytree(REPO / folder, clone / folder)
        shutil.copy(REPO / "docker-compose.yml", clone)
        (clone / "target").mkdir()
        (clone / "target/tools").symlink_to(TOOLS)
        (clone / "target/venv").symlink_to(sys.prefix)
        # A link would be resolved to its old place.
        shutil.copy(ARRESTOR, clone / "target/arrestor")
        yield clone


@pytest.mark.parametrize(
    "test",
    ["test_chart_fleet.py::test_the_charts_own_redis", "test_compose.py::test_the_redis_profile"],
    ids=["chart", "compose"],
)
def test_a_fleet_runs_from_a_clone_under_a_mount_and_with_a_space(clone: Path, test: str) -> None:
    paths = {"ARRESTOR_BIN": str(clone / "target/arrestor"), "TMPDIR": str(clone)}
    ended = subprocess.run(
        [clone / "target/venv/bin/python", "-m", "pytest", "--tb=short", f"tests/deploy/{test}"],
        cwd=clone,
        env={**os.environ, **paths},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "1 passed" in ended.stdout
