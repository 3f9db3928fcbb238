"""A user's own code, named as 'file.py:name' or 'package.module:name'."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.errors import EtudeError, brief

PACKAGE = str(Path(__file__).parent)


def is_reference(entry: str) -> bool:
    _, colon, name = entry.rpartition(":")
    return bool(colon) and name.isidentifier()


def load(reference: str, what: str, modules: dict[str, ModuleType], kind: str = "function") -> Any:
    """`modules` holds the files already run, so that two names from one file share its state."""
    source, _, name = reference.rpartition(":")
    if source not in modules:
        modules[source] = _import(source, what)
    module = modules[source]
    found = getattr(module, name, None)
    if not (callable(found) or (kind == "task" and found is not None)):
        homes = (module.__name__, "etude.discovery.tasks")
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") in homes]
        raise EtudeError(f"{source} has no {kind} '{name}'. It has: {', '.join(own) or 'none'}.")
    return found


def _import(source: str, what: str) -> ModuleType:
    path = Path(source)
    if source.endswith(".py") and not path.is_file():
        raise EtudeError(f"There is no {what} file {source}.")
    # The file may import its neighbours.
    folder = str(path.parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        # Dataclasses and pickle look a module up by name; but it must not hide a library's.
        if path.stem in sys.modules or path.stem in sys.stdlib_module_names:
            module.__name__ = spec.name = spec.loader.name = f"etude_{what}_{path.stem}"  # type: ignore[attr-defined]
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise EtudeError(f"Cannot import the {what}s in {source}: {brief(error)}.") from error
    return module


def where(error: BaseException) -> str:
    """The last line that ran in the first file outside Etude, as ' (at FILE, line N)'."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(PACKAGE)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" (at {own[-1].filename}, line {own[-1].lineno})" if own else ""
