"""Whether a value is a secret, going by the name that it was given under."""

import re
from enum import IntEnum
from functools import lru_cache


class Suspicion(IntEnum):
    NONE = 0
    IF_RANDOM = 1
    """The value is a secret if it looks random. Only their values tell `weather_key` from `group_key`."""
    UNLESS_WORD = 2
    """The value is a secret unless it is a short word, since a bare `key` may name a column."""
    CERTAIN = 3


# These match a name's words, in lower case and joined by spaces.
PASSWORD = r"\w*(password|passwd|passphrase|passcode)s?|pwd|pw|\w*api ?keys?"
SECRET = re.compile(
    rf"(^| )({PASSWORD}|\w*secrets?|credentials?|creds|auth|authorization|bearer|cookies?|jwt"
    r"|(api|access|secret|private|auth|bearer|refresh|account|app|client|license|subscription|signing|security"
    r"|hf|hub|github|openai|anthropic|wandb) ?(key|token)s?|(db|user|admin|smtp) pass)$|^(token|pass)$"
)
PERHAPS = re.compile(rf"(^| )({PASSWORD}|secret|auth)( |$)|(key|token)s?$|(^| )(pat|pass|sig|signature|appid)$")
ORDINARY = re.compile(
    r"(^| )(variable|var|env|file|path|dir|name|type|method|mode|header|url|host|region|user|username|model"
    r"|(sort|answer|cache|primary|column|field|prompt|group|label|object|s|public"
    r"|eos|bos|pad|unk|sep|mask|stop|start|end|special) (key|token)s?)$"
)

FILE = re.compile(r"\S*\.(json|pem|txt|ya?ml|toml|key|env)")
SPECIAL_TOKEN = re.compile(r"<.*>|\[[^\d,]{0,24}\d{0,3}\]|\W*|.{1,2}", re.DOTALL)
SHORT_WORD = re.compile(r"(?!.*(key|secret|pass))[a-z]{1,8}")
COLUMN = re.compile(r"(?:[A-Z]?[a-z]{1,14}(?:[_.]|(?=[A-Z]))){0,4}[A-Z]?[a-z]{1,14}_?\d{0,2}")


def words_of(name: str) -> str:
    """A name's words in lower case: 'X-ApiKey2' gives 'x api key'. Of a dotted name, only the last part counts."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-200:].rpartition(".")[2])).lower()


@lru_cache(maxsize=1024)
def suspicion(name: str, around: Suspicion = Suspicion.NONE) -> Suspicion:
    """How far a name suggests a secret. `around` is the enclosing table's, as `credentials` may hold `openai`."""
    words = words_of(name)
    if SECRET.search(words):
        return Suspicion.CERTAIN
    if ORDINARY.search(words):
        return Suspicion.NONE
    if words == "key":
        return max(around, Suspicion.UNLESS_WORD)
    return max(around, Suspicion.IF_RANDOM if PERHAPS.search(words) else Suspicion.NONE)


def is_secret(value: str, level: Suspicion) -> bool:
    if not level or SPECIAL_TOKEN.fullmatch(value) or FILE.fullmatch(value) or re.match(r"\w+://", value):
        return False
    if level == Suspicion.IF_RANDOM:
        return any(map(looks_random, listed(value)))
    return level == Suspicion.CERTAIN or not SHORT_WORD.fullmatch(value)


def listed(value: str) -> list[str]:
    """The items of a list that was typed without quotes, as `a,b` or `[a, b]`, and so stayed one text."""
    return [item.strip() for item in value.strip("[]").split(",")]


def is_numeric_secret(name: str, digits: str) -> bool:
    """Whether a number is a password or a key, and not a count or a game's secret."""
    if re.search(rf"(^| )({PASSWORD})$", words_of(name)):
        return len(digits) >= 4
    return len(digits) >= 12 and suspicion(name) == Suspicion.CERTAIN


def looks_random(value: str) -> bool:
    """Whether a value could be a generated key, and not a word, a column's name, a short number or a sentence."""
    return bool(re.fullmatch(r"[\w+/=.:~%|-]{8,}", value, re.ASCII)) and not COLUMN.fullmatch(value)
