"""Keeps strangers, and other pages in the operator's browser, away from a dashboard."""

import hmac
import json
import logging
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Middleware

from streamgpu.web.settings import is_loopback

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_log = logging.getLogger("streamgpu")


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def guard(token: str | None) -> Middleware:
    """Check each request, and give every error as JSON."""

    @web.middleware
    async def checked(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            if token is None:
                _check_host(request)
            elif not (_has(request, token) or request.path == "/" or request.path.startswith("/static/")):
                raise RefusalError(401, 'This needs the token, in the header "Authorization: Bearer TOKEN".')
            if request.method not in ("GET", "HEAD"):
                _check_origin(request)
            response = await handler(request)
            if token is not None and request.path == "/" and not _has(request, token):
                response.set_status(401)  # The page holds no data, and asks for the token.
        except RefusalError as refusal:
            response = _error(refusal.status, str(refusal))
        except web.HTTPException as refusal:
            response = _error(refusal.status, f"{request.method} {request.path}: {refusal.reason}.")
            response.headers.update({"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else {})
        except Exception as error:
            _log.exception("A bug in streamgpu failed a request to the dashboard. The job runs on.")
            response = _error(500, f"A bug in streamgpu: {type(error).__name__}. The job's log has more.")
        response.headers.update(_HEADERS | ({"WWW-Authenticate": "Bearer"} if response.status == 401 else {}))
        return response

    return checked


def _has(request: web.Request, token: str) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(errors="replace"), token.encode())


def _check_host(request: web.Request) -> None:
    """A page can have its own name point at this machine, and would then count as the same origin."""
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise RefusalError(
            403, "With no token, the dashboard answers only to the name localhost or a loopback address."
        )


def _check_origin(request: web.Request) -> None:
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    # A browser's own word comes first, since a proxy may have changed the host.
    foreign = site != "same-origin" if site else origin is not None and origin.partition("://")[2] != request.host
    if foreign:
        raise RefusalError(403, "Another site's page may not control a job.")
    # No form can send this type, and a script elsewhere must first ask leave, which is never given.
    if request.method == "POST" and request.content_type != "application/json":
        raise RefusalError(415, 'Send the header "Content-Type: application/json".')


def _error(status: int, message: str) -> web.Response:
    return web.Response(status=status, text=json.dumps({"error": message}), content_type="application/json")
