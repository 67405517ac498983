"""The fixtures that the official MCP conformance suite expects, for 2025-11-25 and 2026-07-28.

The suite dictates the names and most of the texts. The tasks extension, which it does not score, is absent.
"""

import argparse
import warnings
from importlib import import_module

from app import server
from event_store import MemoryEventStore
from mcp.shared.exceptions import MCPDeprecationWarning

# Importing a module registers its fixtures. `content` leads because the header checks call the first
# listed tool without arguments.
FIXTURES = [
    "content",
    "schemas",
    "notifications",
    "server_requests",
    "input_required",
    "prompts",
    "resources",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
args = parser.parse_args()

# Logging and sampling are deprecated, but the suite still tests them.
warnings.simplefilter("ignore", MCPDeprecationWarning)
for module in FIXTURES:
    import_module(module)

# On a loopback address the SDK also refuses a foreign Host or Origin, which the suite checks.
server.run(
    "streamable-http", host="127.0.0.1", port=args.port, event_store=MemoryEventStore(), retry_interval=100
)
