"""Finds a user's changes to a model's code: hooks, patched `forward` methods, and modules of the user's own classes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# The last holds the code that comes with a checkpoint.
LIBRARIES = {"torch", "transformers", "peft", "accelerate", "bitsandbytes", "kernels", "transformers_modules"}
HOOK_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# transformers and peft leave these on a model. They change no value and no weight's gradient.
IDLE_HOOKS = {"output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads"}


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in LIBRARIES


def is_library_code(function: Any) -> bool:
    """Whether a function and all that it wraps are a library's. `wraps` copies `__module__`, but not the globals."""
    own = function.func if isinstance(function, partial) else function
    home = getattr(own, "__globals__", {}).get("__name__") or type(own).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return _is_library(home) and (wrapped is None or is_library_code(wrapped))


def _hooks(module: nn.Module) -> list[Any]:
    hooks = [hook for kind in HOOK_KINDS for hook in vars(module)[kind].values()]
    return [hook for hook in hooks if not (getattr(hook, "__name__", "") in IDLE_HOOKS and is_library_code(hook))]


def _global_hooks() -> list[Any]:
    return [hook for kind in HOOK_KINDS for hook in getattr(torch_module, f"_global{kind}").values()]


def has_stock_forward(module: nn.Module) -> bool:
    """Whether the module's class and `forward` are a library's. accelerate's wrappers, which place or cast, count."""
    wrapper = vars(module).get("_hf_hook")
    wrappers = getattr(wrapper, "hooks", [wrapper] if wrapper else [])
    classes = map(type, [module, *wrappers])
    return all(_is_library(kind.__module__) for kind in classes) and is_library_code(module.forward)


def is_customised(module: nn.Module) -> bool:
    """Whether a user has hooked or changed this module itself. Those inside it do not count."""
    return bool(_hooks(module)) or not has_stock_forward(module)


def has_custom_code(modules: Iterable[nn.Module]) -> bool:
    """Whether one of these modules is customised, or a hook is set on all modules."""
    return bool(_global_hooks()) or any(map(is_customised, modules))


def code_of(model: nn.Module) -> object:
    """A value that stays equal until a hook, a `forward` method, a module or a parameter is added or replaced."""
    modules = [(m, type(m), m.forward, _hooks(m), *map(id, m._parameters.values())) for m in model.modules()]
    return _global_hooks(), modules


@contextmanager
def using_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Swap these functions in for the modules' `forward` methods, and afterwards put back any earlier patches."""
    patched = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
        for module, forward in patched.items():
            module.forward = forward
