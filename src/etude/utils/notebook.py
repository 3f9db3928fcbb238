"""Output and errors in a Jupyter or Colab notebook. IPython is imported only where it is already running."""

import gc
import html
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from etude.errors import EtudeError
from etude.utils.interrupts import interruptible_between_imports

PAGE_HEIGHT = 800


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return getattr(_shell(), "kernel", None) is not None


def code_name(filename: str) -> str:
    """Return a name that users know for a source file. A cell's is 'Cell In[3]', and not its temporary file."""
    label = _shell().compile.format_code_name(filename) if in_notebook() else None
    return " ".join(label) if label else filename


def framed(page: str) -> str:
    """Wrap a whole HTML page for a cell's output. Its styles and scripts cannot reach the notebook."""
    page = f'<base href="about:srcdoc">{page}'  # Without it, a link within the page would open the notebook's URL.
    style = f"width: 100%; height: {PAGE_HEIGHT}px; border: 0; background: white"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


class InlineBar:
    """A progress bar in a cell's output, which is updated in place and needs no widgets."""

    def __init__(self) -> None:
        self._display: Any = None

    def show(self, done: int, total: float, text: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress> <span style="white-space: pre-wrap">'
        shown = {"text/plain": text, "text/html": f"{bar}{html.escape(text)}</span>"}
        if self._display:
            self._display.update(shown, raw=True)
        else:
            self._display = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)


@contextmanager
def in_cell() -> Iterator[None]:
    """In a notebook, let a job that is stopped or fails leave the kernel fit to run it again, and say so briefly."""
    if not in_notebook():
        yield
        return
    try:
        with interruptible_between_imports():
            yield
    except BaseException as error:
        if is_brief := isinstance(error, EtudeError | KeyboardInterrupt):
            lines = [f"{type(error).__name__}: {error}" if isinstance(error, EtudeError) else "Interrupted."]
            vars(error)["_render_traceback_"] = lines.copy  # IPython shows these in place of a traceback.
        _release_frames(error, keep_places=not is_brief)
        gc.collect()
        raise


def _release_frames(error: BaseException, keep_places: bool) -> None:
    """IPython keeps the last traceback, whose frames would keep the model and its optimiser during the next run."""
    waiting, seen = [error], set[int]()
    while waiting:
        if id(link := waiting.pop()) not in seen:
            seen.add(id(link))
            traceback.clear_frames(link.__traceback__)
            if not keep_places:  # A cleared frame still holds its function, and so whatever that closes over.
                _drop_frames(link)
            waiting += filter(None, (link.__cause__, link.__context__))


def _drop_frames(error: BaseException) -> None:
    """Unlink the traceback entry by entry, since a context manager puts back the entry that it was given."""
    entry, error.__traceback__ = error.__traceback__, None
    while entry:
        entry.tb_next, entry = None, entry.tb_next
