"""Takes secrets out of text: those that this process was given, and those that their form gives away."""

import json
import re
from collections.abc import Iterable
from threading import Lock
from typing import TextIO
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<hidden-secret>"
SHORTEST = 5
# A value this long turns up nowhere by chance, so it is also hidden inside a word, or cut short.
DISTINCTIVE = 12
# What people give to a server that takes any key.
STAND_INS = {"secret", "password", "ollama", "bearer", "unused", "not-needed", "placeholder"}
PREFIXES = r"sk-|[sr]k_(?:live|test)_|gsk_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|xai-|tvly-|pplx-|nvapi-|AIza"
ISSUED_KEY = re.compile(
    rf"(?<![\w-])(?:(?:{PREFIXES})(?=[\w-]{{0,40}}\d)[\w-]{{20,}}|hf_[A-Za-z0-9]{{30,}}|A[KS]IA[A-Z0-9]{{16}}\b"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
)
URL_PASSWORD = re.compile(r"(?<=://)[^\s/:@]{0,256}:[^\s/\"']{1,256}(?=@)")
URL_KEY = re.compile(r"(?i)([?&](?:[a-z_-]{0,20}(?:api_?key|_token|password|secret)|key|token|sig)=)[\w%+/=.~-]{16,}")

_known: tuple[str, ...] = ()
_lock = Lock()


def remember(secret: str) -> None:
    """From now on, `scrubbed` hides this value. One as short as an ordinary word or number is let be."""
    global _known
    secret = secret.strip()
    least = SHORTEST + (secret.isalpha() or secret.isdecimal())
    if len(secret) < least or secret.lower() in STAND_INS or secret in HIDDEN or HIDDEN in secret:
        return
    forms = {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], unquote(secret)}
    forms |= {encode(secret, safe="", errors="replace") for encode in (quote, quote_plus)}
    with _lock:
        _known = tuple(sorted(forms.union(_known), key=len, reverse=True))


def distinctive_secrets() -> list[str]:
    return [secret for secret in _known if len(secret) >= DISTINCTIVE]


def scrubbed(text: str) -> str:
    """The text with `HIDDEN` for each secret. It takes time in proportion to its length."""
    present = [secret for secret in _known if secret[:DISTINCTIVE] in text]
    for secret in present:
        literal = re.escape(secret)
        text = re.sub(literal if len(secret) >= DISTINCTIVE else rf"(?<![^\W_]){literal}(?![^\W_])", HIDDEN, text)
    for secret in present:
        if len(secret) > DISTINCTIVE and not secret[:DISTINCTIVE].replace(" ", "").isalpha():
            text = re.sub(rf"{re.escape(secret[:DISTINCTIVE])}[\w-]*", HIDDEN, text)
    if "://" in text:
        text = URL_KEY.sub(rf"\1{HIDDEN}", URL_PASSWORD.sub(HIDDEN, text))
    return ISSUED_KEY.sub(HIDDEN, text)


def scrub_error(error: BaseException) -> None:
    """Scrub an exception and those behind it, which a traceback shows. A cause that cannot be scrubbed is dropped."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is earlier for earlier in seen):
        if _has_secret(link):
            link.args = tuple(scrubbed(part) if isinstance(part, str) else part for part in link.args)
        if seen and _has_secret(link):
            seen[-1].__cause__ = seen[-1].__context__ = None
            return
        seen.append(link)
        link = link.__cause__ or link.__context__


def _has_secret(error: BaseException) -> bool:
    return scrubbed(text := str(error)) != text


def copy_scrubbed(lines: Iterable[bytes], file: TextIO) -> None:
    """Copy a process's output to its log."""
    for line in lines:
        try:
            print(scrubbed(line.decode(errors="replace")), end="", file=file, flush=True)
        except OSError:
            continue  # The disk is full. The process would block if nothing read its output.
