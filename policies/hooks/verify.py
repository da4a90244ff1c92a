"""How a webhook's receiver checks that a request came from Foldline.

Verify the body's bytes before you parse them, and remember each `webhook-id` for five minutes to refuse replays.
"""

import base64
import hmac
import time


def verified(key: str, headers, body: bytes) -> bool:
    secret = base64.b64decode(key.removeprefix("whsec_"))
    sent = headers["webhook-timestamp"]
    digest = hmac.digest(secret, f"{headers['webhook-id']}.{sent}.".encode() + body, "sha256")
    matches = hmac.compare_digest(b"v1," + base64.b64encode(digest), headers["webhook-signature"].encode())
    return matches and abs(time.time() - int(sent)) < 300
