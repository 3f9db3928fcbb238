"""The one error that users are meant to see."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class EtudeError(Exception):
    """A fault that the user can mend. The message names the cause and the place."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def unusable(error: OSError) -> EtudeError:
    advice = " Make room, and the same command resumes." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return EtudeError(f"Cannot use {error.filename or 'a file'}: {error.strerror or brief(error)}.{advice}")


def brief(error: BaseException) -> str:
    """Another library's error on one line."""
    text = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
