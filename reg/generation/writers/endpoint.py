"""The address of an OpenAI-compatible server, and a client whose failures become one-line errors."""

import asyncio
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi

from reg.config.replying import Llm
from reg.errors import InputError, UpstreamError
from reg.generation.writers.content import visible_text
from reg.runtime.hosts import is_loopback

KEY = "REG_LLM_API_KEY"
CHAT = "chat/completions"
Json = dict[str, Any]
_MAX_EVENT_BYTES = 2**24
_LONGEST_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Endpoint:
    """The base URL of an OpenAI-compatible server, and the model to ask for."""

    url: str
    model: str
    retries: int = 2
    """Retries after a 429, a 5xx or a failure to connect. REG's service uses 0, and leaves retrying to its client."""

    @classmethod
    def parse(cls, url: str | None, model: str | None) -> Self | None:
        """Validate `--llm-url` and `--llm-model`. Return None if neither is given."""
        if url is None and model is None:
            return None
        if not (url and model):
            raise InputError("--llm-url and --llm-model go together; give both")
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.password or not re.fullmatch(r"(api-version=[\w-]+)?", parts.query):
            raise InputError(f"--llm-url must be like http://127.0.0.1:8001/v1, with any key in {KEY} instead")
        path = parts.path.rstrip("/").removesuffix(f"/{CHAT}").removesuffix("/responses")
        default_path = "/openai/v1" if _is_azure(url) else "/v1"
        return cls(parts._replace(path=path or default_path).geturl(), model)

    def url_of(self, route: str) -> str:
        parts = urlsplit(self.url)
        return parts._replace(path=f"{parts.path}/{route}").geturl()


def _is_azure(url: str) -> bool:
    parts = urlsplit(url)
    return bool(parts.query) or (parts.hostname or "").endswith(".azure.com")


class Client:
    """An asynchronous client that sends and returns plain JSON, so that no field is added, dropped or changed."""

    def __init__(self, endpoint: Endpoint, config: Llm) -> None:
        self._endpoint = endpoint
        self._timeout_seconds = config.timeout_seconds
        self._key = os.environ.get(KEY, "").strip()
        self._semaphore = asyncio.Semaphore(config.concurrency)
        parts = urlsplit(endpoint.url)
        host = parts.hostname or ""
        self._proxy = None if is_loopback(host) or proxy_bypass(host) else getproxies().get(parts.scheme)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self._key and _is_azure(self._endpoint.url):
            headers["api-key"] = self._key
        trusted = ssl.create_default_context()
        trusted.load_verify_locations(certifi.where())  # Python from python.org finds no certificates on macOS
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trusted),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout_seconds, sock_read=self._timeout_seconds),
            read_bufsize=_MAX_EVENT_BYTES,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def judge(self, messages: list[Any]) -> str:
        """Return the model's answer to a question, at a temperature of 0 unless it refuses one."""
        body = {"model": self._endpoint.model, "messages": messages}
        async with self.turn():
            try:
                answer = await self.post(CHAT, body | {"temperature": 0})
            except UpstreamError as error:
                if error.status != 400 or "temperature" not in json.dumps(error.body):
                    raise
                answer = await self.post(CHAT, body)
            return visible_text(answer["choices"][0]["message"].get("content"))

    async def post(self, route: str, body: Json) -> Json:
        with self._failures():
            async with await self._accepted(route, body) as response:
                return dict(json.loads(await response.read()))

    async def events(self, route: str, body: Json) -> AsyncGenerator[Json, None]:
        """Yield each server-sent event's data. Closing the iterator closes the connection, which stops the server."""
        with self._failures():
            async with await self._accepted(route, body) as response:
                data: list[bytes] = []
                last: Json = {}
                has_ended = route != CHAT
                async for line in response.content:
                    if line.startswith(b"data:"):
                        data.append(line.removeprefix(b"data:").strip())
                    elif data and not line.strip():
                        text, data = b"\n".join(data), []
                        if text != b"[DONE]":
                            last = dict(json.loads(self._without_key(text) if b'"error"' in text else text))
                            has_ended = has_ended or any(one.get("finish_reason") for one in last.get("choices") or ())
                            yield last
                        elif last and not has_ended:  # some servers never give a reason
                            yield last | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}

    @asynccontextmanager
    async def turn(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Hold a concurrency slot and apply the timeout while a request is made and its answer is read."""
        with self._failures(seconds):
            async with self._semaphore, asyncio.timeout(seconds or self._timeout_seconds):
                yield

    async def _accepted(self, route: str, body: Json) -> aiohttp.ClientResponse:
        """Send a request, retrying what may pass, and return its response unless that is an error."""
        url = self._endpoint.url_of(route)
        retries = self._endpoint.retries
        for attempt in range(retries + 1):
            wait = 0.5 * 2**attempt
            try:
                response = await self._session.post(url, json=body, proxy=self._proxy, allow_redirects=False)
            except aiohttp.ClientConnectorError:
                if attempt == retries:
                    raise
            else:
                if response.status < 300:
                    return response
                error = await self._refusal(response)
                if attempt == retries or not (response.status == 429 or response.status >= 500):
                    raise error
                wait = int(error.retry_after) if error.retry_after.isdecimal() else wait
            await asyncio.sleep(min(wait, _LONGEST_WAIT_SECONDS))
        raise AssertionError

    async def _refusal(self, response: aiohttp.ClientResponse) -> UpstreamError:
        """The error's message names no more than the cause's code, since the server's words may quote the prompt."""
        async with response:
            content = self._without_key(await response.read())
        body: Any = {"error": {"message": content[:1000].decode(errors="replace")}}
        code = ""
        with suppress(ValueError, TypeError, KeyError):
            body = json.loads(content)
            code = body["error"]["code"]
        cause = f" ({code})" if isinstance(code, str) and re.fullmatch(r"[a-z_]{1,40}", code) else ""
        advice = {401: f"; check {KEY}", 403: f"; check {KEY}", 404: "; check --llm-url and --llm-model"}
        message = f"the LLM server answered {response.status}{cause}{advice.get(response.status, '')}"
        wait = re.fullmatch(r"[\w ,:.]{1,40}", response.headers.get("Retry-After", ""), re.ASCII)
        return UpstreamError(message, retry_after=wait[0] if wait else "", status=response.status, body=body)

    def _without_key(self, content: bytes) -> bytes:
        """A short key is a placeholder, such as "none", and replacing it would garble words."""
        return content.replace(self._key.encode(), b"[key]") if len(self._key) >= 6 else content

    @contextmanager
    def _failures(self, query_seconds: float | None = None) -> Iterator[None]:
        """Report a failure only by its kind, because its message may quote the prompt or the API key."""
        try:
            yield
        except TimeoutError:
            config_key = "search.query_seconds" if query_seconds else "llm.timeout_seconds"
            seconds = query_seconds or self._timeout_seconds
            raise UpstreamError(f"the LLM server took over {seconds:g} s; raise {config_key}", True) from None
        except aiohttp.ClientConnectionError:
            raise UpstreamError("the connection to the LLM server failed; check --llm-url, and that it is up") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, *MALFORMED):
            raise malformed_answer() from None


MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What reading JSON of an unexpected shape raises."""


def malformed_answer() -> UpstreamError:
    return UpstreamError("the LLM server's answer was cut short or is no chat completion; check --llm-url")
