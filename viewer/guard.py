"""Keeps other web sites from reading the data or writing labels through a user's browser."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# With any port, since a tunnel's near end has its own.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.I | re.ASCII)
_HEADERS = {
    # Plotly writes its own style sheet.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # The same port may serve another dataset tomorrow.
    "Cache-Control": "no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = _refusal(scope) if scope["type"] == "http" else None
        app = PlainTextResponse(refusal, 403) if refusal else self._app
        await app(scope, receive, with_headers)


def _refusal(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    if not _LOOPBACK.fullmatch(host := headers.get("host", "")):
        return "This viewer answers only at localhost. From another machine, use an SSH tunnel."
    is_ours = headers.get("origin", f"http://{host}").lower() == f"http://{host}".lower()
    is_ours &= headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    # A link on another site may open the page, whose own requests then come from here.
    is_link = scope["path"] == "/" and headers.get("sec-fetch-mode") == "navigate"
    return None if is_ours or is_link else "This viewer answers only its own page."
