"""The benchmark that `tests/bench` runs."""
