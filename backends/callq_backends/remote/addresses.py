"""Addresses of the form tcp://HOST:PORT."""

import re
import socket
from contextlib import suppress
from typing import NamedTuple

_FORM = re.compile(r"tcp://(?:\[([0-9a-f:.]+)\]|([\w.-]{1,253}|\*)):([0-9]{1,5}|\*)/?", re.I)
_EVERYWHERE = ("*", "0.0.0.0", "::")


class Address(NamedTuple):
    host: str
    port: int  # 0 for any that is free

    def __str__(self) -> str:
        return f"tcp://{self.bracketed}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def bracketed(self) -> str:
        return f"[{self.host}]" if self.is_ipv6 else self.host

    @property
    def is_everywhere(self) -> bool:
        return self.host in _EVERYWHERE

    @property
    def can_be_dialled(self) -> bool:
        """False if it leaves the host or the port open, as only a listener may."""
        return self.host != "*" and self.port != 0

    @property
    def is_interface(self) -> bool:
        return any(self.host == name for _, name in socket.if_nameindex())

    def bindable(self) -> "Address":
        """ZeroMQ binds to numbers and to interfaces, but not to names."""
        if self.is_everywhere or self.is_interface:
            return self
        found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        ipv4_first = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return self._replace(host=str(ipv4_first[4][0]))


def parse(text: str) -> Address:
    found = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
    if found and (port := int(found[3].replace("*", "0"))) <= 65535:
        with suppress(UnicodeError):  # a name that no resolver could be asked for, such as a..b
            return Address((found[1] or found[2]).lower().encode("idna").decode(), port)
    raise ValueError(f"an address looks like tcp://HOST:PORT, not like {text!r:.300}")
