"""Who may use a server: whoever has its key, and no web page that it has not been told of."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from pathlib import Path

from plait.serve.refusals import Refusal
from plait.support.errors import InputError
from plait.support.options import names_in

KEY_VARIABLE = "PLAIT_API_KEY"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]*))(?::\d*)?")


class Access:
    def __init__(
        self, key: str | None, hosts: Iterable[str] = (), origins: Iterable[str] = ()
    ) -> None:
        self._digest = None if key is None else _digest(key)
        self._hosts = {"localhost", *(_host_name(x) for x in names_in(hosts, "allowed_hosts"))}
        self.origins = [x.lower().rstrip("/") for x in names_in(origins, "allowed_origins")]
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/]+", origin):
                raise InputError(f"an origin is like https://example.com, found {origin!r}")

    @property
    def has_key(self) -> bool:
        return self._digest is not None

    def check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        # Digests have one length, so the time tells nothing of the key's.
        if self._digest and not (
            hmac.compare_digest(_digest(given.strip()), self._digest) and scheme.lower() == "bearer"
        ):
            message = "the request needs the server's key, as 'Authorization: Bearer KEY'"
            raise Refusal(HTTPStatus.UNAUTHORIZED, message, {"www-authenticate": "Bearer"})

    def check_page(self, headers: Mapping[str, str]) -> None:
        """A browser says which page has made a request, and by what name it found the server."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A page whose own name is made to resolve to this machine is of the same origin.
        if not self.has_key and not self._knows(name := _host_name(host)):
            message = f"the server does not answer to the name {name!r:.100}: see --allow-host"
            raise Refusal(HTTPStatus.FORBIDDEN, message)
        if origin is None:
            is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        else:
            is_own = origin.lower() in (f"http://{host}", f"https://{host}")
            is_foreign = not is_own and origin.lower() not in self.origins
        if is_foreign and "*" not in self.origins:
            message = "a page of another origin may not use the server: see --allow-origin"
            raise Refusal(HTTPStatus.FORBIDDEN, message)

    def _knows(self, name: str) -> bool:
        if name in self._hosts or "*" in self._hosts:
            return True
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def read_key(file: str | os.PathLike[str] | None) -> str | None:
    """From the file if one is named, and otherwise from the environment."""
    if file is None and KEY_VARIABLE not in os.environ:
        return None
    where = KEY_VARIABLE if file is None else repr(os.fspath(file))
    try:
        text = os.environ[KEY_VARIABLE] if file is None else Path(file).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the key from {where}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"the key in {where} is not UTF-8: save it so") from None
    # An empty one is most likely a secret that did not arrive, and must not open the server.
    if not re.fullmatch("[!-~]+", key := text.strip()):
        raise InputError(f"{where} must hold one key, of ASCII characters without spaces")
    return key


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _host_name(host: str) -> str:
    found = _HOST.fullmatch(host.lower())
    return found[1] or found[2] if found else host
