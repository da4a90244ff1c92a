"""The dashboard's web application, to be mounted at /ui/.

It changes nothing but its own sessions. Only the stylesheet is served without the token, and no page may run a script
or load anything from elsewhere. It has threads of its own, so a slow page never holds up a proxied request.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl

from aiohttp import web

from foldline.console.sessions import LIFETIME, SignIns
from foldline.errors import ConfigError, StoreError
from foldline.store import Store

_PAGES = {
    "/": "conversations",
    "/conversations/{id}": "conversation",
    "/conversations/{id}/history": "history",
    "/conversations/{id}/history/{number}": "item",
    "/checkpoints/{id}": "checkpoint",
    "/checkpoints/{id}/{side:before|after}/{number}": "checkpoint_item",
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
    app.router.add_post("/sign-out", site.sign_out)
    for path, page in (_PAGES | {"": "conversations", "/{id:.*}": ""}).items():
        app.router.add_get(path, partial(site.show, page))
        app.router.add_post(path, partial(site.show, page))  # the form for the token, which stands in for any page
    return app


async def to_dashboard(request: web.Request) -> web.Response:
    return _redirect(str(request.rel_url.with_path("/ui/", keep_query=True)))


class _Dashboard:
    """Checks the token or the session cookie, and renders pages in its own threads."""

    def __init__(self, store: Store, token: str) -> None:
        if not token:
            raise ConfigError("the dashboard needs a token")
        self._store, self._sessions = store, SignIns(store, token)
        self._pool = ThreadPoolExecutor(2, "dashboard")

    async def threads(self, app: web.Application) -> AsyncIterator[None]:
        yield
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def show(self, page: str, request: web.Request) -> web.Response:
        is_form = request.content_type == "application/x-www-form-urlencoded"
        form = dict(parse_qsl((await request.read()).decode(errors="replace"))) if is_form else {}
        token = form.get("token", request.query.get("token"))
        if token and self._sessions.is_token(token):
            return self._sign_in(request)
        return await self._in_thread(partial(self._page, page, request, tried=token is not None))

    async def sign_out(self, request: web.Request) -> web.Response:
        def end() -> web.Response:
            self._sessions.end(request.cookies.get(self._sessions.cookie, ""))
            return _redirect("/ui/")

        response = await self._in_thread(end)
        if response.status == 303 and self._sessions.cookie in request.cookies:
            response.del_cookie(self._sessions.cookie, path="/ui")
        return response

    def _sign_in(self, request: web.Request) -> web.Response:
        """Sets the session cookie and redirects, which takes the token out of the address bar."""
        response = _redirect(str(request.rel_url.without_query_params("token")))
        secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
        name, session = self._sessions.cookie, self._sessions.start()
        response.set_cookie(name, session, max_age=LIFETIME, path="/ui", httponly=True, samesite="Lax", secure=secure)
        return response

    async def _in_thread(self, answer: Callable[[], web.Response]) -> web.Response:
        def guarded() -> web.Response:
            try:
                return answer()
            except ConfigError as error:
                return _html(404, _render("error", title="Not found", cause=str(error)))
            except StoreError as error:
                return _html(503, _render("error", title="The store cannot be read", cause=str(error)))

        return await asyncio.get_running_loop().run_in_executor(self._pool, guarded)

    def _page(self, page: str, request: web.Request, *, tried: bool) -> web.Response:
        from foldline.console import pages

        if not self._sessions.is_live(request.cookies.get(self._sessions.cookie, "")):
            return _html(401, _render("sign_in", wrong=tried))
        if not page:
            raise ConfigError("there is no such page")
        query = {**request.query, **request.match_info}
        return _html(200, getattr(pages, page)(self._store, query.pop("id", ""), query))


def _render(template: str, **values: object) -> str:
    from foldline.console.rendering import render  # Jinja loads on the first visit, not at start-up

    return render(template, {}, **values)


def _html(status: int, text: str) -> web.Response:
    return web.Response(status=status, text=text, content_type="text/html", headers=_HEADERS)


def _redirect(location: str) -> web.Response:
    return web.Response(status=303, headers=_HEADERS | {"Location": location})
