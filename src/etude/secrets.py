"""Keys, tokens and passwords, which must reach no file, page, tracker or message."""

import re
from typing import Any

HIDDEN = "<secret>"
SECRET_NAME = re.compile(r"api_?key|password|secret", re.IGNORECASE)


def redacted(value: Any) -> Any:
    """Settings, nested or by dotted keys, with each secret replaced by `HIDDEN`."""
    if isinstance(value, dict):
        return {key: HIDDEN if SECRET_NAME.search(str(key)) else redacted(inner) for key, inner in value.items()}
    return list(map(redacted, value)) if isinstance(value, list) else value


def scrubbed(text: str) -> str:
    """Text without the password of any URL in it."""
    return re.sub(r"(?<=://)[^/\s@]+@", f"{HIDDEN}@", text)
