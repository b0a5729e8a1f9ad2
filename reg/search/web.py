"""Searching the web through a SearXNG instance. Only its snippets are read: no result's address is ever fetched."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Any

import aiohttp
from pydantic import BaseModel, ValidationError

from reg.search.passages import Passage, Unavailable, passages_of

MAX_BYTES = 2 * 2**20
RESULTS = 10
PASSAGES_EACH = 2
_SNIPPET_CHARACTERS = 4000
_ADVICE = {
    403: "add json to search.formats in its settings",
    429: "set server.limiter: false in its settings, or add this machine to pass_ip in its limiter.toml",
}


class _Answer(BaseModel):
    results: list[Any]


class Web:
    """A search provider that queries a SearXNG instance."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._url = url
        self._timeout_seconds = timeout_seconds

    def find(self, query: str, question: str = "", context: Sequence[str] = ()) -> list[Passage]:
        loop = asyncio.new_event_loop()  # asyncio.run would wait for a hung name lookup, past the deadline
        try:
            results = _Answer.model_validate_json(loop.run_until_complete(self._fetch(query))).results
        except TimeoutError:
            raise Unavailable(f"it took over {self._timeout_seconds:g} s; raise search.timeout_seconds") from None
        except aiohttp.ClientError:
            raise Unavailable("the connection failed; check --search, and that it is up") from None
        except ValidationError:
            raise Unavailable("its answer is not SearXNG's JSON; check --search") from None
        finally:
            loop.close()
        usable = (result for result in results if isinstance(result, dict) and _text(result, "content"))
        found: list[Passage] = []
        for result in islice(usable, RESULTS):
            passages = passages_of(_text(result, "title"), _link(result), _text(result, "content"))
            found.extend(islice(passages, PASSAGES_EACH))
        return found

    async def _fetch(self, query: str) -> bytes:
        """Send the query, and return the response's body, which may not exceed MAX_BYTES."""
        timeout = aiohttp.ClientTimeout(self._timeout_seconds, ceil_threshold=float("inf"))
        session = aiohttp.ClientSession(timeout=timeout)
        params = {"q": query, "format": "json"}
        async with session, session.get(self._url, params=params, allow_redirects=False) as response:
            if response.status != 200:
                raise Unavailable(f"it answered {response.status}; {_ADVICE.get(response.status, 'check --search')}")
            body = bytearray()
            async for chunk in response.content.iter_chunked(2**16):
                body += chunk
                if len(body) > MAX_BYTES:
                    raise Unavailable(f"its answer is above the limit of {MAX_BYTES // 2**20} MB")
            return bytes(body)


def _text(result: dict[str, Any], key: str) -> str:
    """Return a result's field, truncated, or an empty string if it is missing or not a string."""
    return value[:_SNIPPET_CHARACTERS] if isinstance(value := result.get(key), str) else ""


def _link(result: dict[str, Any]) -> str | None:
    """Return a result's URL if it is http or https, and otherwise None."""
    return url if (url := _text(result, "url")).lower().startswith(("http://", "https://")) else None
