"""Byte ranges from a web server, whose passing failures are waited out."""

import asyncio
import http.client
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from h5_tfds import locations
from h5_tfds.errors import StorageError

PAUSES = (0.1, 0.4, 1.5, 4.0)  # Seconds between attempts, unless the server asks for more.
_LONGEST_PAUSE = 60
_PASSING = (408, 429, 500, 502, 503, 504)
_UNQUOTED = "%!#$&'()*+,/:;=?@[]"


class Part(NamedTuple):
    data: bytes
    headers: Mapping[str, str]


class _Passing(OSError):
    """A failure that the next attempt may not meet."""

    pause = 0


def get(url: str, start: int, stop: int) -> Part:
    from fsspec.asyn import sync

    # A URL that is encoded already must stay as it is, to keep its signature.
    store = locations.filesystem(url, encoded="%" in url, get_client=_client)
    return sync(store.loop, _retried, store, url, f"{start}-{stop - 1}")


async def _client(**configured: Any) -> Any:
    import aiohttp

    settings: dict[str, Any] = {
        "trust_env": True,  # For proxies.
        "requote_redirect_url": False,
        "middlewares": (_with_legal_url,),
        "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=60),
    }
    return aiohttp.ClientSession(**settings | configured)


async def _with_legal_url(request: Any, send: Any) -> Any:
    """Quotes spaces and the like, also after a redirect, and changes nothing else."""
    quoted = urllib.parse.quote(str(request.url), _UNQUOTED, errors="surrogateescape")
    request.url = type(request.url)(quoted, encoded=True)
    return await send(request)


async def _retried(store: Any, url: str, span: str) -> Part:
    import aiohttp

    for pause in PAUSES:
        try:
            return await _attempt(store, url, span)
        except (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError):
            raise
        except _Passing as error:
            pause = max(pause, error.pause)
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError):
            pass
        await asyncio.sleep(pause)
    return await _attempt(store, url, span)


async def _attempt(store: Any, url: str, span: str) -> Part:
    import aiohttp

    session = await store.set_session()
    headers = {**store.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    settings = store.kwargs | {"headers": headers | {"Range": f"bytes={span}"}}
    try:
        async with session.get(store.encode_url(url), **settings) as reply:
            sent = reply.headers.get("Content-Range", "")
            if reply.status == 206 and re.search(rf"\b{span}/", sent):
                return Part(await reply.read(), reply.headers)
            raise _refusal(reply)
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, aiohttp.ClientResponseError) as e:
        # Their texts quote whole URLs, also those that a server has redirected to.
        raise StorageError(
            f"{locations.public(url)}: the request failed ({type(e).__name__})."
        ) from None


def _refusal(reply: Any) -> OSError:
    if reply.status == 404:
        return FileNotFoundError()
    if reply.status in (200, 206):  # A cache may send all of a file while it is being filled.
        return _Passing("the server does not serve byte ranges.")
    text = f"the server answers {reply.status} {http.client.responses.get(reply.status, '')}."
    if reply.status not in _PASSING:
        return OSError(text)
    error, asked = _Passing(text), reply.headers.get("Retry-After", "")
    error.pause = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0
    return error
