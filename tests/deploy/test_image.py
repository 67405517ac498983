"""The image is not built here, so this checks what would most easily break its build."""

import re
from pathlib import Path

from .machine import REPO


def test_the_build_context_has_every_file_that_the_crates_name() -> None:
    kept = [REPO / path for path in re.findall(r"^!(.+)", (REPO / ".dockerignore").read_text(), re.M)]
    named: list[Path] = []
    for crate in (REPO / "crates").iterdir():
        for source in [*crate.glob("*.toml"), *crate.glob("build.rs"), *crate.glob("src/**/*.rs")]:
            text = source.read_text()
            named += [source.parent / path for path in re.findall(r'include_\w+!\(\s*"([^"]+)"', text)]
            if source.parent == crate:
                named += [crate / path for path in re.findall(r'["=](\.\./[^"]+)"', text)]
    assert named
    assert [path for path in named if not any(map(path.resolve().is_relative_to, kept))] == []


def test_the_builder_has_the_workspaces_rust_version() -> None:
    [version] = re.findall(r'^rust-version = "(.+)"', (REPO / "Cargo.toml").read_text(), re.M)
    assert f"FROM rust:{version}-" in (REPO / "deploy/Dockerfile").read_text()
