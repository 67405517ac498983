"""Serve the stand-ins for the vendors that receive webhooks, and record every request."""

import argparse
import json
import sys
from http.server import ThreadingHTTPServer
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from receivers.server import Received, Vendors, handler_for

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--record", required=True, metavar="FILE", help="gains one JSON line per request")
parser.add_argument("--token", required=True, help="HEC token and routing key: 32 hex digits")
args = parser.parse_args()


def record(received: Received) -> None:
    request, outcome = received.request, received.outcome
    line = {
        "vendor": received.vendor,
        "status": outcome.status,
        "problem": outcome.problem,
        "body": request.values() if received.vendor == "splunk" else request.json(),
        "live": outcome.live,
    }
    with open(args.record, "a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


ThreadingHTTPServer(("127.0.0.1", args.port), handler_for(Vendors(args.token, record))).serve_forever()
