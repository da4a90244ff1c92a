"""The dashboard's sessions. Each is signed, so every replica knows it, and the store lists those that were ended."""

import hmac
import secrets
import time

from foldline.store import Store, ended_sessions

LIFETIME = 12 * 3_600


class SignIns:
    """Starts, checks and ends the sessions of one token. A session is the text of its cookie."""

    def __init__(self, store: Store, token: str) -> None:
        self._database, self._token = store.database, _bytes(token)
        # Browsers send a cookie to every port of a host, so its name is this proxy's own.
        self.cookie = f"foldline_{self._signature('cookie')[:8]}"

    def is_token(self, given: str) -> bool:
        return hmac.compare_digest(_bytes(given.strip()), self._token)

    def start(self) -> str:
        claim = f"{int(time.time()) + LIFETIME}.{secrets.token_hex(16)}"
        return f"{claim}.{self._signature(claim)}"

    def is_live(self, session: str) -> bool:
        claim = self._claim(session)
        return bool(claim and not ended_sessions.holds(self._database, claim[1]))

    def end(self, session: str) -> None:
        if claim := self._claim(session):
            ended_sessions.add(self._database, claim[1], expires_at=claim[0], now=time.time())

    def _claim(self, session: str) -> tuple[int, str] | None:
        """Its expiry and id, if it is genuine and has not expired."""
        claim, _, signature = session.rpartition(".")
        expiry, dot, id = claim.partition(".")
        is_genuine = dot and hmac.compare_digest(_bytes(signature), self._signature(claim).encode())
        return (int(expiry), id) if is_genuine and int(expiry) > time.time() else None

    def _signature(self, claim: str) -> str:
        return hmac.new(self._token, _bytes(claim), "sha256").hexdigest()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
