"""Checks a cluster's address before Ray is given it, since Ray retries a bad one for minutes."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from vhil.core.errors import MachineFault, UsageError

_CONNECT_SECONDS = 5
_CLIENT = "ray://"
_FORMS = "HOST:PORT or auto on one of the cluster's nodes, or ray://HOST:PORT from anywhere"


@dataclass(frozen=True)
class Address:
    text: str
    host: str = ""
    """Empty for `auto`."""
    port: int = 0

    def __str__(self) -> str:
        return self.text

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: str) -> Address:
    if text == "auto":
        text = os.environ.get("RAY_ADDRESS") or text
    if text == "auto":
        return Address(text)
    location = text.removeprefix(_CLIENT)
    try:
        parts = urlsplit(f"//{location}")
        if parts.hostname and parts.port and parts.netloc == location and "@" not in location:
            parts.hostname.encode("idna")
            return Address(text, parts.hostname, parts.port)
    except ValueError:
        pass
    raise UsageError(f"--ray takes {_FORMS}, not {text!r}.")


def check_reachable(address: Address) -> None:
    if address.host:
        try:
            socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
        except OSError as error:
            raise MachineFault(
                f"cannot reach a Ray cluster at {address}: {error.strerror or error}. "
                "Check the address, and that the cluster's head is up."
            ) from None
    on_a_node = any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"]))
    if not (on_a_node or address.text.startswith(_CLIENT)):
        raise UsageError(
            f"--ray {address} works only on a node of the cluster, and no Ray node runs here. "
            f"Use the head's client port instead, as in {_CLIENT}{address.host or 'HOST'}:10001."
        )
