"""Tests of what a company's network and people ask for: proxies, IPv6, sign-on, approvers and tokens."""

import sys
from pathlib import Path

# The packages `harness` and `scripted_model` lie there. mypy finds them by itself, but pytest does not.
sys.path.append(str(Path(__file__).resolve().parents[1] / "agents"))
