"""Tests that a new build opens what a released one stored, and keeps its public names."""

import sys
from pathlib import Path

# The packages `deploy` and `benchmark` lie beside this one. pytest and mypy find them by themselves,
# but `python -m tests.compatibility.record` does not.
sys.path.append(str(Path(__file__).resolve().parents[1]))
