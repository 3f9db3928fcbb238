"""The names that Etude leaves to TRL."""

import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from etude.errors import EtudeError

# Other names must give AttributeError, since pickle and its like probe every module.
LIKE_TRLS = re.compile(r"\w+(Config|Trainer|Parser|Arguments|Callback|_reward|_template|_dataset|_schema)|get_\w+")


class NeedsTrl(EtudeError, ImportError):
    """A name needs TRL, which is not installed. It is an ImportError too, which scripts catch for optional imports."""


def from_trl(module: str, name: str) -> Any:
    if (name == "__version__" or not name.startswith("_")) and find_spec("trl"):
        return getattr(import_module(module), name)
    if LIKE_TRLS.fullmatch(name):
        raise NeedsTrl(f"{module}.{name} is TRL's own code, so it needs TRL. Run `pip install trl`.")
    raise AttributeError(name)
