"""The new `audit verify` on a released export."""

from pathlib import Path

import pytest
from deploy.machine import variables

from .evidence import verify
from .recording import Recording, lines


@pytest.fixture
def verify_key(recording: Recording) -> str:
    return variables(recording.text("secrets.env"))["ARRESTOR_VERIFY_KEY"]


def test_it_verifies_with_every_form_of_checkpoint(
    recording: Recording, verify_key: str, tmp_path: Path
) -> None:
    own = tmp_path / "checkpoints.jsonl"
    own.write_text(lines(recording.text("export.jsonl"))[-1])
    held = [own, recording.path("checkpoints.json"), recording.path("webhook-checkpoint.json")]
    verdict = verify(recording.path("export.jsonl"), verify_key, *held)
    assert verdict.returncode == 0, verdict.stderr


def test_it_fails_once_a_record_is_altered(recording: Recording, verify_key: str, tmp_path: Path) -> None:
    altered = tmp_path / "export.jsonl"
    altered.write_bytes(recording.path("export.jsonl").read_bytes().replace(b"Refund loop", b"Refund"))
    assert verify(altered, verify_key).returncode == 1
