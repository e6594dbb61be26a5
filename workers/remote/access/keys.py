"""Which secrets an address may get.

Variables have two origins, the shell and a command's `.env`. A vendor's key goes to that vendor.
OpenAI's variables go to OpenAI, to loopback, and to the OPENAI_BASE_URL of their own origin. A
`.env` may have come with a download, so an address that it alone names gets nothing of the shell's.
"""

from collections.abc import Mapping
from ipaddress import ip_address

import httpx2

from scaffold.core.base.errors import ConfigError
from scaffold.workers.remote.access.origins import origins
from scaffold.workers.remote.access.vendors import vendor_at

_ADDRESS, _KEY, _HEADERS = "OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_CUSTOM_HEADERS"
_ACCOUNT = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}


class Keys:
    """What the environment holds for one address."""

    def __init__(self, url: httpx2.URL) -> None:
        self.vendor = vendor_at(url)
        self._shell, self._file = shell, file = origins()
        in_shell, in_file = _names(shell, url), _names(file, url)
        self._is_from_file = in_file and not in_shell
        self._takes_any = is_loopback(url) or (self.vendor and self.vendor.variable) == _KEY
        self._variables = self._offered(file, in_file)
        if in_shell and not in_file and file.get(_ADDRESS):  # The file's key is another server's.
            self._variables.pop(_KEY, None)
        if not self._is_from_file:
            self._variables.pop(_HEADERS, None)  # One could tell a gateway where to send the key.
            self._variables |= self._offered(shell, in_shell)

    @property
    def key(self) -> str:
        own = self.vendor and self._variables.get(self.vendor.variable)
        return own or self._variables.get(_KEY, "")

    @property
    def headers(self) -> dict[str, str]:
        account = {_ACCOUNT[name]: v for name, v in self._variables.items() if name in _ACCOUNT}
        return account | _parse_headers(self._variables.get(_HEADERS, ""))

    @property
    def advice(self) -> str:
        """How to give this address a key."""
        variable = self.vendor.variable if self.vendor else _KEY
        if self._is_from_file:
            return (
                f"This address comes from .env, so it gets no key from the shell. Set {variable} "
                f"in .env, or set {_ADDRESS} in the shell."
            )
        if self.vendor:
            return f"Set {variable} to your {self.vendor.name} key, or pass api_key."
        return (
            f"Set {_ADDRESS} to this address and {_KEY} to its key, both in the shell or both in "
            ".env, or pass api_key."
        )

    def check_given(self, key: str, *, with_address: bool) -> None:
        """Refuse a program's own key if a `.env` has chosen where it goes."""
        is_foreign = not with_address or key.strip() in map(str.strip, self._shell.values())
        if self._is_from_file and key and is_foreign and key not in self._file.values():
            raise ConfigError(
                f"The address comes from {_ADDRESS} in .env, and the key does not. "
                f"Put the key in .env too, or set {_ADDRESS} in the shell."
            )

    def check_client(self, key: str) -> None:
        """A client that was made with no key has taken OpenAI's, whatever its address."""
        self.check_given(key, with_address=True)
        is_openais = key in (self._shell.get(_KEY), self._file.get(_KEY))
        if key and is_openais and not self._takes_any and key not in self._variables.values():
            raise ConfigError(
                f"The client holds {_KEY}, and its address is not OpenAI's. Give it that server's "
                f"api_key, or set {_ADDRESS} to its address if the key is meant for it."
            )

    def _offered(self, origin: Mapping[str, str], names_address: bool) -> dict[str, str]:
        names = [self.vendor.variable] if self.vendor else []
        if names_address or self._takes_any:
            names += [_KEY, _HEADERS, *_ACCOUNT]
        return {name: origin[name] for name in names if name in origin}


def ambient_headers(environment: Mapping[str, str]) -> list[str]:
    """The headers that the openai package takes from the environment, for any address."""
    return [*_ACCOUNT.values(), *_parse_headers(environment.get(_HEADERS, ""))]


def is_loopback(url: httpx2.URL) -> bool:
    try:
        return ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def _names(origin: Mapping[str, str], url: httpx2.URL) -> bool:
    """Whether the origin's OPENAI_BASE_URL is on the same server."""
    try:
        named = httpx2.URL(origin.get(_ADDRESS, ""))
    except httpx2.InvalidURL:
        return False
    return (named.scheme, named.host, named.port) == (url.scheme, url.host, url.port)


def _parse_headers(text: str) -> dict[str, str]:
    lines = (line.partition(":") for line in text.split("\n"))
    return {name.strip(): value.strip() for name, colon, value in lines if colon}
