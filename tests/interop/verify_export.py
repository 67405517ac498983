"""Check an audit export without Arrestor's code: verify_export.py FILE VERIFY_KEY_BASE64"""

import json
import sys
from base64 import b64decode
from hashlib import sha256
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"not verified: {fault}")


key = Ed25519PublicKey.from_public_bytes(b64decode(sys.argv[2]))
read: dict[tuple[str, Any], tuple[int, int, str]] = {}  # chain -> first position, last position, last hash
signed, issues = {}, set()
with open(sys.argv[1], "rb") as file:  # Binary lines end only at \n; events may hold U+2028.
    for line in map(json.loads, file):
        if "checkpoint" in line:
            key.verify(b64decode(line["signature"]), line["checkpoint"].encode())  # Raises if forged.
            point = json.loads(line["checkpoint"])
            require(point["purpose"] == "arrestor.audit-checkpoint.v1", "not an audit checkpoint")
            chain = point["workspaceId"], point["chain"]
            signed[chain] = point["first"], point["position"], point["hash"]
            require(signed[chain] == read.get(chain), f"{chain} differs from its checkpoint")
            issues.add((point["issuedAt"], point["chains"]))
        else:
            chain, position = (line["workspaceId"], line["chain"]), line["position"]
            text = "{workspaceId}\n{chain}\n{position}\n{prevHash}\n{hmac}\n{event}".format_map(line)
            require(sha256(text.encode()).hexdigest() == line["hash"], f"{chain} altered at {position}")
            first, last, last_hash = read.get(chain, (position, position - 1, line["prevHash"]))
            require((position, line["prevHash"]) == (last + 1, last_hash), f"{chain} broken at {position}")
            read[chain] = first, position, line["hash"]
require(signed == read, "a chain does not end with a checkpoint")
require([chains for _, chains in issues] == [len(read)], "the export is empty, spliced, or lacks a chain")
print(sum(last - first + 1 for first, last, _ in read.values()), "records verified")
