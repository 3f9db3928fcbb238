"""The one error that users are meant to see."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from etude.utils.secrets.scrubbing import scrub_error, scrubbed

OUT_OF_MEMORY = (
    "Out of memory. Lower optim.micro_batch_tokens or rollout.batch_tokens and run again, "
    "or start a run with optim.lora_rank=16. `etude plan` shows what takes the memory."
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is for lack of memory. Only CUDA has a class for that; MPS and the CPU raise RuntimeError."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


class EtudeError(Exception):
    """A fault that the user can mend. The message names the cause and the place, and holds no secret."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(scrubbed(part) if isinstance(part, str) else part for part in parts))


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def unusable(error: OSError) -> EtudeError:
    advice = " Make room, and the same command resumes." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return EtudeError(f"Cannot use {error.filename or 'a file'}: {error.strerror or brief(error)}.{advice}")


def brief(error: BaseException) -> str:
    """Another library's error on one line."""
    text = " ".join(scrubbed(str(error)).split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    """Keeps secrets out of the traceback of whatever is raised."""
    try:
        yield
    except BaseException as error:
        scrub_error(error)
        raise


@contextmanager
def explained() -> Iterator[None]:
    """Turn a full disk, a lack of memory and other errors of the system into an `EtudeError`."""
    try:
        with scrubbing_errors():
            yield
    except OSError as error:
        raise (EtudeError(OUT_OF_MEMORY) if error.errno == errno.ENOMEM else unusable(error)) from error
    except EtudeError:
        raise
    except Exception as error:
        if "(os error " in str(error):  # From safetensors or tokenizers.
            raise EtudeError(f"Cannot write a file ({brief(error)}). Is the disk full?") from error
        if not is_out_of_memory(error):
            raise
        raise EtudeError(OUT_OF_MEMORY) from error
