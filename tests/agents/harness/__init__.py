"""What surrounds the gateway in these tests: its upstreams, its operator and its clients."""
