"""Who may use the server."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from shardwright.errors import OptionError
from shardwright.speech.server.limits import Refusal

KEY_VARIABLE = "SHARDWRIGHT_API_KEY"
KEY_PROTOCOL = "openai-insecure-api-key."
"""A page cannot set a WebSocket's headers, so it offers its key as a subprotocol that starts so, as OpenAI's do."""

_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Access:
    """Who may call: whoever has the `key`. With no key, programs here, or anywhere if `allow_no_key`.

    A web page must also be from one of the `origins`.
    """

    key: str | None = field(repr=False)
    allow_no_key: bool = False
    origins: Sequence[str] = ()

    @classmethod
    def from_environment(cls, allow_no_key: bool, origins: Iterable[str] = ()) -> Access:
        """An empty key is refused: it is more often a script's unset variable than a wish for an open server."""
        key = os.environ.get(KEY_VARIABLE)
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise OptionError(f"{KEY_VARIABLE} must be one or more ASCII characters, with no space. Or unset it.")
        return cls(key, allow_no_key, tuple(map(_origin, origins)))

    def check_address(self, address: str) -> None:
        """Refuse to listen where other machines could use the server unasked."""
        if not (self.key or self.allow_no_key or ipaddress.ip_address(address).is_loopback):
            raise OptionError(
                f"On {address}, anyone who can reach this machine could use the server. "
                f"Set {KEY_VARIABLE}, or pass --allow-no-key if that is meant."
            )

    def check_request(self, headers: Mapping[str, str], protocols: Iterable[str] = ()) -> None:
        """Refuse a request by its headers alone, and the subprotocols that it offers if it is a WebSocket's."""
        host = headers.get("host", "localhost")
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer.strip()] if scheme.lower() == "bearer" else []
        # A browser sends that header only where CORS lets it. Until origins are named, a proxy may be seeing to that.
        if self.origins or not (self.key and keys):
            self._check_origin(headers.get("origin"), host)
        if self.key is None:
            if not (self.allow_no_key or _cannot_be_rebound(host)):
                message = f"Without {KEY_VARIABLE} or --allow-no-key, call the server localhost or by its IP address."
                raise Refusal(403, message, code="forbidden_host")
            return
        offered = next((name.removeprefix(KEY_PROTOCOL) for name in protocols if name.startswith(KEY_PROTOCOL)), "")
        keys += [offered, unquote(offered)]  # A subprotocol cannot hold such characters as / and =.
        if not any(hmac.compare_digest(key.encode(), self.key.encode()) for key in keys):
            message = (
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or, "
                f"from a web page's WebSocket, as the subprotocol '{KEY_PROTOCOL}KEY'."
            )
            raise Refusal(401, message, code="invalid_api_key")

    def _check_origin(self, origin: str | None, host: str) -> None:
        # Some WebSocket libraries send our own. But so does a page whose owner points its name here (DNS rebinding).
        is_own = origin in (f"http://{host}", f"https://{host}") and (self.key or _cannot_be_rebound(host))
        if origin is not None and origin not in self.origins and not is_own:
            message = f"This server refuses web pages from {origin[:200]}, as --allow-origin does not name it."
            raise Refusal(403, message, code="forbidden_origin")


def _origin(text: str) -> str:
    """The origin that a user typed, as a browser spells it."""
    try:
        parts = urlsplit(text.strip())
        host = (parts.hostname or "").encode("idna").decode()
        port = parts.port
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:-]+", host) or not parts.scheme or parts.path.strip("/") or parts.query:
        raise OptionError(
            f"--allow-origin takes one site's scheme, host and port, such as http://localhost:3000, not {text!r}. "
            "It takes no path and no wildcard, and a page must be served, not opened as a file."
        )
    name = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{name}" + ("" if port in (None, _USUAL_PORTS.get(parts.scheme)) else f":{port}")


def _cannot_be_rebound(host: str) -> bool:
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
