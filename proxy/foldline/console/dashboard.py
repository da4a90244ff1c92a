"""The dashboard's web application, to be mounted at /ui/.

It only reads. Nothing but the stylesheet is served without the token, and no page may run a script or load anything
from elsewhere. Its work has threads of its own, so a slow page never holds up a proxied request's call to the store.
"""

import asyncio
import hmac
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from foldline.errors import ConfigError, StoreError
from foldline.store import Store

_PAGES = {
    "/": "conversations",
    "/conversations/{id}": "conversation",
    "/conversations/{id}/history": "history",
    "/checkpoints/{id}": "checkpoint",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self';"
        " base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def dashboard(store: Store, token: str) -> web.Application:
    site = _Dashboard(store, token)
    app = web.Application()
    app.cleanup_ctx.append(site.threads)
    stylesheet = files(__package__).joinpath("style.css").read_text(encoding="utf-8")

    async def style(request: web.Request) -> web.Response:
        return web.Response(text=stylesheet, content_type="text/css", headers=_HEADERS)

    app.router.add_get("/style.css", style)
    for path, page in (_PAGES | {"": "conversations", "/{id:.*}": ""}).items():
        app.router.add_get(path, site.handler(page))
    return app


class _Dashboard:
    """Checks the token or the session cookie, and renders pages in its own threads."""

    def __init__(self, store: Store, token: str) -> None:
        if not token:
            raise ConfigError("the dashboard needs a token")
        self._store, self._token = store, token
        # Browsers send a cookie to every port of a host. So it is not the token itself, and its name is this proxy's.
        signed = hmac.new(_bytes(token), b"dashboard", "sha256").hexdigest()
        self._cookie, self._session = f"foldline_{signed[:8]}", signed[8:]
        self._pool = ThreadPoolExecutor(2, "dashboard")

    async def threads(self, app: web.Application) -> AsyncIterator[None]:
        yield
        self._pool.shutdown(wait=False, cancel_futures=True)

    def handler(self, page: str) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if _same(request.query.get("token", "").strip(), self._token):
                return self._sign_in(request)
            admitted = _same(request.cookies.get(self._cookie, ""), self._session)
            loop = asyncio.get_running_loop()
            status, html = await loop.run_in_executor(self._pool, self._answer, page, request, admitted)
            return web.Response(status=status, text=html, content_type="text/html", headers=_HEADERS)

        return handle

    def _sign_in(self, request: web.Request) -> web.Response:
        """Sets the session cookie and redirects, which takes the token out of the address bar."""
        response = web.Response(
            status=303, headers=_HEADERS | {"Location": str(request.rel_url.without_query_params("token"))}
        )
        secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(self._cookie, self._session, path="/ui", httponly=True, samesite="Lax", secure=secure)
        return response

    def _answer(self, page: str, request: web.Request, admitted: bool) -> tuple[int, str]:
        from foldline.console import pages  # Jinja loads on the first visit, not at start-up

        if not admitted:
            return 401, pages.render("sign_in", wrong="token" in request.query)
        try:
            if not page:
                raise ConfigError("there is no such page")
            return 200, getattr(pages, page)(self._store, request.match_info.get("id", ""), request.query)
        except ConfigError as error:
            return 404, pages.render("error", title="Not found", cause=str(error))
        except StoreError as error:
            return 503, pages.render("error", title="The store cannot be read", cause=str(error))


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(secret))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
