"""Check webhooks with the Standard Webhooks project's own library: verify_webhook.py SECRET

Reads one delivery per line of stdin, as {"headers": {...}, "body": "text"}.
"""

import json
import sys

from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(sys.argv[1])
deliveries = [json.loads(line) for line in sys.stdin.buffer]
if not deliveries:
    sys.exit("not verified: no deliveries")
for number, delivery in enumerate(deliveries, 1):
    try:
        webhook.verify(delivery["body"], delivery["headers"], json_parse=False)
    except WebhookVerificationError as fault:
        sys.exit(f"not verified: delivery {number}: {fault}")
print(len(deliveries), "webhooks verified")
