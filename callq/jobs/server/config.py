"""The options of `callq server`, and the combinations that it refuses as unsafe."""

import ipaddress
import ssl
from dataclasses import dataclass, field

from callq.errors import CallqError
from callq.jobs.stores import StoreAddress


@dataclass(frozen=True)
class ServerSettings:
    store: StoreAddress
    host: str
    port: int
    token: str = field(repr=False)
    max_request: int
    allowed_hosts: list[str]
    cert: str | None
    key: str | None
    no_tls: bool

    def __post_init__(self) -> None:
        if not (self.token or is_loopback(self.host)):
            raise CallqError(
                f"listening on {self.host!r} lets other machines in, so it needs a token: "
                "set CALLQ_TOKEN to a long random text, here and for each client"
            )
        if self.store.kind == "http":
            raise CallqError("--store must be a SQLite file or redis://..., not another server")
        if self.key and not self.cert:
            raise CallqError("--key needs --cert")
        if self.cert and self.no_tls:
            raise CallqError("give --cert or --no-tls, not both")
        if not (self.cert or self.no_tls or is_loopback(self.host)):
            raise CallqError(
                f"listening on {self.host!r} without TLS would send the token and every job across "
                "the network in clear. Give --cert FILE, or --no-tls if something else protects "
                "the link, such as a VPN or a proxy that ends TLS"
            )

    def tls(self) -> ssl.SSLContext | None:
        if not self.cert:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert, self.key)
        except OSError as error:
            files = f"--cert {self.cert}" + (f" --key {self.key}" if self.key else "")
            raise CallqError(f"cannot load {files}: {error}") from error
        return context


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
