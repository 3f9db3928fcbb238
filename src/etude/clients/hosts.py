"""Telling a server on this machine, which is reached directly, so that no proxy is sent its requests and keys."""

import socket
from ipaddress import ip_address

import httpx2


def is_local(url: str) -> bool:
    host = httpx2.URL(url).host
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost" or host == socket.gethostname().lower()
    return address.is_loopback or address.is_unspecified
