"""Reaching a server on this machine directly, so that no proxy is sent its requests and keys."""

import socket
from ipaddress import ip_address

import httpx2


def transport_for(url: str) -> httpx2.HTTPTransport | None:
    """A client that is given a transport ignores `http_proxy` and its kin. None leaves them in force."""
    return httpx2.HTTPTransport() if is_local(url) else None


def is_local(url: str) -> bool:
    host = httpx2.URL(url).host
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost" or host == socket.gethostname().lower()
    return address.is_loopback or address.is_unspecified
