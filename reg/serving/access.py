"""Who may ask: API keys, the filters that they are bound to, and the web pages that may reach the service."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from reg.errors import InputError
from reg.retrieval.filters import Where, parse_where
from reg.runtime.hosts import is_loopback
from reg.serving.refusals import Refusal

KEY = "REG_API_KEY"
BOUND_KEYS = "REG_API_KEYS"
ADMIN_KEY = "REG_ADMIN_KEY"


@dataclass(frozen=True)
class Keys:
    """The keys' digests. Ray keeps a copy of the settings, so they hold no key itself."""

    filters: Mapping[bytes, Where]
    """The filter that each key is bound to. That of `REG_API_KEY` is empty."""
    admin: bytes | None

    @classmethod
    def from_environment(cls) -> Self:
        try:
            bound = {key: parse_where(where) for key, where in json.loads(os.environ.get(BOUND_KEYS) or "{}").items()}
            if not all(key.strip() and where for key, where in bound.items()):
                raise ValueError
        except (ValueError, AttributeError):
            raise InputError(
                f'{BOUND_KEYS} must map each key to a filter, as in {{"KEY": {{"tenant": "a"}}}}'
            ) from None
        key, admin = (os.environ.get(name, "").strip() for name in (KEY, ADMIN_KEY))
        names = [*bound, *filter(None, (key, admin))]
        if len(set(map(_digest, names))) < len(names):
            raise InputError(f"a key is twice in {KEY}, {BOUND_KEYS} and {ADMIN_KEY}; give each its own")
        filters = {_digest(name): where for name, where in (bound | ({key: ()} if key else {})).items()}
        return cls(filters, _digest(admin) if admin else None)

    def filter_of(self, headers: Headers, needs_admin: bool) -> Where:
        """Return the filter that a request's key is bound to, or refuse the request."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = _digest(key) if scheme.lower() == "bearer" and key.strip() else None
        if digest and digest == self.admin:
            return ()
        if self.filters and not digest:
            raise Refusal(401, "send the service's key as `Authorization: Bearer KEY`", code="invalid_api_key")
        if self.filters and digest not in self.filters:
            raise Refusal(401, "this is not one of the service's keys; check it", code="invalid_api_key")
        if needs_admin:
            raise Refusal(403, f"changing the index needs the key in the service's {ADMIN_KEY}")
        return self.filters.get(digest or b"", ())


def check_page(headers: Headers, origins: Sequence[str]) -> None:
    """Refuse a request to a loopback address that a web page could have made.

    A page can post there from its own origin, or have its own host name resolve there.
    """
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    try:
        name = urlsplit(f"//{host}").hostname or ""
        is_known_host = is_loopback(name) or name == "0.0.0.0" or name in (urlsplit(one).hostname for one in origins)
        is_own_page = origin is None or urlsplit(origin).netloc == host
    except ValueError:
        is_known_host = is_own_page = False
    if not is_known_host or not (is_own_page or origin in origins or "*" in origins):
        raise Refusal(403, f"this Host or Origin is not the service's own; add it to serve.origins, or set {KEY}")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
