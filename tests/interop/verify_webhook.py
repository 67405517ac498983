"""Check webhooks with the Standard Webhooks project's own library: verify_webhook.py SECRET FILE

The file has one delivery per line, as {"headers": {...}, "body": "text"}.
"""

import json
import sys

from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(sys.argv[1])
with open(sys.argv[2], "rb") as file:
    deliveries = [json.loads(line) for line in file]
if not deliveries:
    sys.exit("not verified: no deliveries")
for number, delivery in enumerate(deliveries, 1):
    try:
        webhook.verify(delivery["body"], delivery["headers"], json_parse=False)
    except WebhookVerificationError as fault:
        sys.exit(f"not verified: delivery {number}: {fault}")
print(len(deliveries), "webhooks verified")
