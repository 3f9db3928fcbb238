"""Who may use a server: this machine's programs, or else those that have its key."""

import hmac
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from etude.envs.agents.api import bearer_key
from etude.envs.agents.chat import Refusal
from etude.errors import EtudeError

KEY_VARIABLE = "ETUDE_API_KEY"


def check_address(host: str, key: str) -> None:
    """Refuse to listen without a key at an address that other machines can reach."""
    if not (key or _is_loopback(host)):
        raise EtudeError(
            f"Other machines could reach a server on {host or 'every address'}, so it needs a key. Put a long random "
            f"one in {KEY_VARIABLE}, and give it to each client as its api_key."
        )


def check_client(headers: Mapping[str, str], key: str) -> None:
    """Refuse a request that lacks the key. With no key, refuse one that a web page has had a browser send."""
    if key:
        if not hmac.compare_digest(bearer_key(headers).encode(), key.encode()):
            raise Refusal("The API key is missing or wrong.", 401, "invalid_api_key")
    elif not all(map(_names_this_machine, (f"//{headers.get('host', '')}", headers.get("origin", "//localhost")))):
        message = f"A server with no key answers only as localhost, and not to web sites. Set {KEY_VARIABLE}."
        raise Refusal(message, 403, "permission_denied")


def _names_this_machine(url: str) -> bool:
    with suppress(ValueError):
        return _is_loopback(urlsplit(url).hostname or "")
    return False


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"
