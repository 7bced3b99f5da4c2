"""Who may use the server."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardwright.errors import OptionError
from shardwright.speech.server.limits import Refusal

KEY_VARIABLE = "SHARDWRIGHT_API_KEY"


@dataclass(frozen=True)
class Access:
    """Who may call: whoever has the `key`. With no key, programs here, or anywhere if `allow_no_key`, but no page."""

    key: str | None = field(repr=False)
    allow_no_key: bool = False

    @classmethod
    def from_environment(cls, allow_no_key: bool) -> Access:
        """An empty key is refused: it is more often a script's unset variable than a wish for an open server."""
        key = os.environ.get(KEY_VARIABLE)
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise OptionError(f"{KEY_VARIABLE} must be one or more ASCII characters, with no space. Or unset it.")
        return cls(key, allow_no_key)

    def check_address(self, address: str) -> None:
        """Refuse to listen where other machines could use the server unasked."""
        if not (self.key or self.allow_no_key or ipaddress.ip_address(address).is_loopback):
            raise OptionError(
                f"On {address}, anyone who can reach this machine could use the server. "
                f"Set {KEY_VARIABLE}, or pass --allow-no-key if that is meant."
            )

    def check_request(self, headers: Mapping[str, str]) -> None:
        """Refuse a request by its headers alone."""
        if self.key is None:
            return self._refuse_web_pages(headers.get("origin"), headers.get("host", "localhost"))
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.key.encode()):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise Refusal(401, message, code="invalid_api_key")

    def _refuse_web_pages(self, origin: str | None, host: str) -> None:
        # A page's owner can point its name at this machine (DNS rebinding), and the page is then of our own origin.
        fixed = _cannot_be_rebound(host)
        if origin is not None and not (fixed and origin == f"http://{host}"):  # Some WebSocket libraries send that one.
            raise Refusal(403, f"A server without {KEY_VARIABLE} refuses web pages.", code="forbidden_origin")
        if not (fixed or self.allow_no_key):
            message = f"Without {KEY_VARIABLE} or --allow-no-key, call the server localhost or by its IP address."
            raise Refusal(403, message, code="forbidden_host")


def _cannot_be_rebound(host: str) -> bool:
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
