"""Finds the secrets in settings: whole values, and parts of URLs, connection strings and command lines."""

import re
from collections.abc import Iterator
from typing import Any

from etude.utils.secrets.names import Suspicion, is_numeric_secret, is_secret, listed, looks_random, suspicion, words_of
from etude.utils.secrets.scrubbing import HIDDEN, ISSUED_KEY, PREFIXES, distinctive_secrets, remember

Span = tuple[int, int]

# Every value in this table is a secret, whatever its name.
HEADERS = "tools.headers"
# Text for a model, in which `password=...` is more likely an instruction than a password.
PROSE = re.compile(r"(^| )(system|rubric|prompts?|instructions?|description|template|stop)$")
ADDRESS = re.compile(r"(^| )(dsn|proxy|url|uri|db|database|connection)$")
LOCAL_PATH = re.compile(r"/[^\s?]*")

# A password may hold a slash or an @ that was never escaped. Digits alone after the colon are a port.
USER_INFO = re.compile(r"(?<=://)(?:[^\s/:?]{0,256}:(?:[^\s/]{0,256}|(?!\d+[/?])\S{1,256}?)|[^\s/:@?]{1,256})(?=@)")
BARE_USER_INFO = re.compile(r"[^\s/:@]+:\S+(?=@)")
QUOTED = r"""'[^']{0,4096}'|"[^"]{0,4096}"|\{[^{}]{0,4096}\}"""
NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80})"
# Each has a `name` and a `value`. Lookaheads let one pair lie within another's value, as in `--env=TOKEN=x`.
PAIRS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=[?&#])(?P<name>[\w.-]{1,80})=(?=(?P<value>[^\s&#'\"]{1,4096}))",
        rf"(?<=;)\s*(?P<name>[\w ]{{1,80}}?) ?= ?(?=(?P<value>{QUOTED}|[^;'\"]{{1,4096}}))",
        rf"(?<![?&#;]){NAME}=(?=(?P<value>{QUOTED}|[^\s;'\"]{{1,4096}}))",
        rf"(?<!\S)(?P<name>--?[\w-]{{1,80}})\s+(?!-)(?=(?P<value>{QUOTED}|[^\s'\"]{{1,4096}}))",
        rf"""{NAME}\\?["']\s*:\s*\\?["'](?=(?P<value>[^"'\\]{{1,4096}}))""",
        r"(?<![\w-])(?P<name>\w{1,40}-[\w-]{1,40}|(?i:authorization|cookie|apikey)): ?(?=(?P<value>[^\n'\"]{1,4096}))",
    )
]
# Each has the secret in its first group.
FORMS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![\w/.-])((?!sk-(?:learn|image)\b)(?:{PREFIXES})[\w-]{{4,}}|hf_(?=[a-z0-9]{{12}}|\w*[A-Z]{{2}})\w{{4,}})",
        r"(?:^|[:'\"] ?)(?:Bearer|bearer) ([\w+/=.~-]{4,})(?=$|['\"])",
        r"(?<!\S)(?:-u|--user)[ =]['\"]?[\w@-]+:(?!//)(?!\d+\b)([^\s'\"]+)",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?)",
        r"(?:hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)([\w/:-]+)",
    )
]
URL_PATH = re.compile(r"https?://[^\s/]+(/[^\s?#'\"]*)")
PATH_KEY = re.compile(r"(?<=/)(?=[^/]*[a-z])(?=[^/]*[A-Z])(?=[^/]*\d)[A-Za-z0-9]{24,}=*(?=/|$)")


def redacted(value: Any, name: str = "") -> Any:
    """Settings, nested or by dotted keys, with `HIDDEN` for each secret. `name` is the setting's, if it is one.

    Two that differ only in their secrets come out equal. The secrets are remembered, for `scrubbed`.
    """
    _redacted(value, name, suspicion(name))  # A key that one setting names may come earlier, in another's URL.
    return _redacted(value, name, suspicion(name))


def _redacted(value: Any, name: str, level: Suspicion) -> Any:
    if isinstance(value, dict):
        within = f"{name}." if name == "tools" or name.startswith(HEADERS) else ""
        return {key: _redacted(inner, f"{within}{key}", suspicion(str(key), level)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [
            _redacted(inner, name, max(level, _announced_by(before)))
            for before, inner in zip([None, *value], value, strict=False)
        ]
    if (
        (name.startswith(HEADERS) and value is not None)
        or (type(value) is int and is_numeric_secret(name, str(value)))
        or (isinstance(value, str) and is_secret(value, level))
    ):
        _remember_parts(str(value))
        return HIDDEN
    return _without(value, _spans(value, name)) if isinstance(value, str) else value


def _announced_by(word: Any) -> Suspicion:
    """How far a word of a list suggests that the next is a secret, as a flag or a header's name may."""
    is_name = isinstance(word, str) and re.fullmatch(r"\w*-[\w-]+|Authorization", word)
    return suspicion(word) if is_name else Suspicion.NONE


def _remember_parts(secret: str) -> None:
    """Remember a secret and its parts. An error may quote only the end of 'Bearer KEY' or 'user:PASSWORD'."""
    scheme = re.match(r"(?i)(bearer|basic|token) +", secret)
    remember(secret[scheme.end() :] if scheme else secret)
    if parts := re.fullmatch(r"[^\s:=]*[:=](\S+)", secret):
        remember(parts[1])
    for item in filter(looks_random, listed(secret)):
        remember(item)


def _spans(text: str, name: str) -> Iterator[Span]:
    if name in ("out", "start_from") or LOCAL_PATH.fullmatch(text):
        return
    yield from (match.span() for match in ISSUED_KEY.finditer(text))
    for secret in filter(looks_random, distinctive_secrets()):
        yield from (match.span() for match in re.finditer(re.escape(secret), text))
    if PROSE.search(words := words_of(name)):
        return
    yield from (match.span() for match in USER_INFO.finditer(text) if ":" in match[0] or looks_random(match[0]))
    if ADDRESS.search(words) and "://" not in text and (bare := BARE_USER_INFO.match(text)):
        yield bare.span()
    for path in URL_PATH.finditer(text):
        yield from (match.span() for match in PATH_KEY.finditer(text, *path.span(1)))
    yield from (match.span(1) for form in FORMS for match in form.finditer(text))
    is_code_or_prose = "\n" in text.strip()
    for pair in (match for pattern in PAIRS for match in pattern.finditer(text)):
        start, end = pair.span("value")
        if re.fullmatch(QUOTED, pair["value"]):
            start, end = start + 1, end - 1
        value, level = text[start:end], suspicion(pair["name"])
        if value.isdecimal():
            is_hidden = is_numeric_secret(pair["name"], value)
        else:
            is_hidden = is_secret(value, min(level, Suspicion.IF_RANDOM) if is_code_or_prose else level)
        if is_hidden and not pair["name"].startswith("--no-"):  # Such a flag takes no value.
            yield start, end


def _without(text: str, spans: Iterator[Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        _remember_parts(text[start:end])
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(pieces) + text[done:]
