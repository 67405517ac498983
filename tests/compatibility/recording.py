"""The files that the recorder writes for one release, and how to run a build on them."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from .deployment import Deployment, new_site

HERE = Path(__file__).resolve().parent
SOON = timedelta(seconds=10)


@dataclass(frozen=True)
class Recording:
    directory: Path

    def path(self, name: str) -> Path:
        return self.directory / name

    def text(self, name: str) -> str:
        return self.path(name).read_bytes().decode()

    def json(self, name: str) -> Any:
        return json.loads(self.text(name))

    def write_text(self, name: str, text: str) -> None:
        self.path(name).write_bytes(text.encode())

    def write_json(self, name: str, document: object) -> None:
        self.write_text(name, json.dumps(document, indent=1) + "\n")

    def time(self, name: str) -> datetime:
        """A moment of the recording, on its own clock."""
        return datetime.fromisoformat(self.json("times.json")[name])

    def held(self, name: str) -> str:
        """A value that a client was handed, and still holds."""
        return str(self.json("held.json")[name])

    def spooled_events(self) -> list[str]:
        """The lines of the gateway's spool. The first of them were shipped before the outage."""
        files = sorted(self.path("gateway/spool").iterdir())
        return [line for file in files for line in lines(file.read_bytes().decode())]

    @contextmanager
    def open(self, binary: Path, after: timedelta = SOON) -> Iterator[Deployment]:
        """A copy of the recorded deployment, that long after the recording. Only Postgres runs at first."""
        with new_site(binary, self.time("ended") + after) as site:
            deployment = Deployment(site, self.text("secrets.env"), self.text("config.json"))
            deployment.postgres.restore(self.text("database.sql"))
            shutil.copytree(self.path("gateway"), deployment.gateway_directory)
            # This file's time says when Flightdeck last confirmed the list, and Git does not keep it.
            confirmed = self.time("list confirmed").timestamp()
            os.utime(deployment.gateway_directory / "revocations.v1", (confirmed, confirmed))
            yield deployment


def recordings() -> list[Recording]:
    """One for each release. A folder is named after its commit."""
    return [Recording(dump.parent) for dump in sorted(HERE.glob("*/database.sql"))]


def lines(text: str) -> list[str]:
    """Splits JSON Lines. `str.splitlines` would also split at characters that an event may hold."""
    return text.removesuffix("\n").split("\n")
