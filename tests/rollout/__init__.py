"""A rolling upgrade and rollback under traffic. Run it with tests/upgrade, and start reading at roll.py."""
