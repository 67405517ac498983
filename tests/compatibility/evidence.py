"""Audit exports, and the command that verifies them."""

import json
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from deploy.machine import ARRESTOR, attempt

from .recording import lines


def verify(export: Path, verify_key: str, *checkpoint_files: Path) -> CompletedProcess[str]:
    held = [f"--checkpoint={file}" for file in checkpoint_files]
    return attempt(ARRESTOR, "audit", "verify", export, f"--verify-key={verify_key}", *held)


def records(export: str) -> dict[tuple[str, str, int], Any]:
    """By workspace, chain and position."""
    parsed = [json.loads(line) for line in lines(export)]
    return {(it["workspaceId"], it["chain"], it["position"]): it for it in parsed if "event" in it}
