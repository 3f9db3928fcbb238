"""A stand-in for CUDA or MPS on a CPU build of torch: ordinary tensors, whose storages are marked as on the device.

It finds operations that mix devices, syncs with the host in a decoding step or under capture, graphs that are captured
again, and float64 on MPS. A graph is a list of ATen operations that is replayed on the same addresses, so a value that
was baked into it gives a wrong result, as on a GPU. It knows nothing of speed, of memory or of the real kernels, and
checks nothing inside a backward pass.
"""

import ctypes
import gc
import math
import re
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from etude.models import hardware

H100, T4, MAC = ("cuda", (9, 0), 79), ("cuda", (7, 5), 14), ("mps", None, 11)
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "masked_select"}
UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "untyped_storage"}
plainly = torch._C.DisableTorchFunction


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_on_device(tensor):
    with plainly():
        return not tensor.is_meta and getattr(tensor.untyped_storage(), "on_device", False)


def caller():
    frame = sys._getframe(1)
    while frame:
        if "/etude/" in (file := frame.f_code.co_filename) and not file.endswith(("hardware.py", "stand_in.py")):
            return f"{file.rpartition('/etude/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside Etude"


def attend_plainly(queries, keys, values, causal, window, scale):
    """One row's attention, as [tokens, heads, dim]. Its last query stands at its last key, and sees `window` more."""
    count = len(keys)
    gaps = torch.arange(count - len(queries), count)[:, None] - torch.arange(count)
    seen = ((gaps >= 0) | (not causal)) & (gaps <= (count if window is None else window))
    by_head = (part.transpose(0, 1).float() for part in (queries, keys, values))
    return scaled_dot_product_attention(*by_head, seen, scale=scale, enable_gqa=True).transpose(0, 1).to(queries.dtype)


def flash(query, key, value, query_starts, key_starts, most_queries, most_keys, _, causal, __, *, scale, **options):
    """What `_flash_attention_forward` computes, with its checks."""
    assert all(part.dtype == torch.int32 and part.is_contiguous() for part in (query_starts, key_starts))
    assert all(p.dtype == query.dtype and p.itemsize == 2 and p.stride(-1) == 1 for p in (query, key, value))
    assert query_starts.diff().max() <= most_queries
    assert key_starts.diff().max() <= most_keys
    parts = (query, query_starts), (key, key_starts), (value, key_starts)
    rows = zip(*(part.split(starts.diff().tolist()) for part, starts in parts), strict=True)
    return [torch.cat([attend_plainly(*row, causal, options["window_size_left"], scale) for row in rows])]


def tensor_at(address, dtype, *shape):
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@torch.library.custom_op("stand_in::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    directory: Tensor,
    layer: int,
    page: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """What the Triton kernel computes, through the same addresses. It is one operation, so a graph replays it."""
    rows, tables, width, *stores = directory.tolist()
    output = query.new_full((*query.shape[:2], value.shape[2]), torch.nan)
    for row, table in enumerate(tensor_at(tables, torch.long, rows, width)):
        slots, held = (table[:, None] * page + torch.arange(page)).flatten()[: positions[row] + 1], []
        for address, new in zip(stores[2 * layer :], (key[row], value[row]), strict=False):
            store = tensor_at(address, new.dtype, int(slots.max()) + 1, *new.shape)
            store[slots[-1]] = new
            held.append(store[slots])
        output[row] = attend_plainly(query[row, None], *held, True, window and window - 1, scale)
    return output


def rotate(states, cos, sin, query_heads, scales, epsilon, offset):
    """What the Triton kernel of this name computes."""
    heads = states.float()
    if scales:
        own = torch.stack([scales[head >= query_heads] for head in range(states.shape[1])]).float() + offset
        heads = heads * (heads.square().mean(-1, keepdim=True) + epsilon).rsqrt() * own
    first, second = heads.chunk(2, -1)
    return (heads * cos + torch.cat([second, first], -1) * sin).to(states.dtype)


def gate(gate_up, is_gelu):
    """What the Triton kernel of this name computes."""
    gates, ups = gate_up.chunk(2, -1)
    return (gelu(gates, approximate="tanh") if is_gelu else silu(gates)) * ups


class Device(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.faults, self.syncs, self.counts = kind, Counter(), Counter(), Counter()
        self.in_backward = self.in_capture = self.in_step = False
        self.graphs = set()

    def fail(self, what):
        self.faults[f"{what} at {caller()}"] += 1

    def sync(self, what):
        self.syncs[f"{what} at {caller()}"] += 1
        if self.in_capture or self.in_step:
            self.fail(f"{what} {'under capture' if self.in_capture else 'in a decoding step'}")

    def mark(self, result):
        with plainly():
            for tensor in tensors_in(result):
                if not tensor.is_meta:
                    tensor.untyped_storage().on_device = True
                    if self.kind == "mps" and tensor.dtype == torch.float64:
                        self.fail("float64 on MPS")
        return result

    def is_named(self, device):
        return isinstance(device, str | torch.device) and str(device).startswith(self.kind)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        if name == "pin_memory":
            return args[0]
        if name in UNCHECKED:
            return func(*args, **kwargs)
        if name in ("backward", "grad") and not self.in_backward:
            return self.backward(name, args, kwargs)
        if name in ("to", "cpu", "cuda"):
            return self.move(func, name, args, kwargs)
        is_here = any(map(is_on_device, tensors := tensors_in(args, kwargs)))
        if self.is_named(kwargs.get("device")):
            if name in ("tensor", "as_tensor") and not is_here:
                self.upload()
            result = func(*args, **kwargs | {"device": "cpu"})
            return self.mark(result.clone() if name == "as_tensor" and not is_here else result)
        if is_here and not self.in_backward:
            self.check(name, args, tensors)
        result = (flash if "_flash_attention_forward" in name else func)(*args, **kwargs)
        stays = name in ("copy_", "_foreach_copy_") or "group_tensors" in name
        self.counts["calls"] += is_here and not self.in_capture and (name == "__setitem__" or bool(tensors_in(result)))
        return self.mark(result) if (is_here or self.in_backward) and not stays else result

    def attribute(self, func, tensor):
        name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and (is_on_device(tensor) or self.in_backward):
            return torch.device(self.kind, 0) if name == "device" else name == f"is_{self.kind}"
        return self.mark(func(tensor)) if name == "grad" and is_on_device(tensor) else func(tensor)

    def backward(self, name, args, kwargs):
        """Run a backward pass. Autograd's own tensors have no marks, so all count as on the device while it runs."""
        outputs, inputs = tuple(tensors_in(args[0])), tuple(tensors_in(args[1:2])) if name == "grad" else ()
        given = tensors_in([kwargs.get(key) for key in ("gradient", "grad_tensors", "grad_outputs")])
        seeds, is_here = tuple(given or map(torch.ones_like, outputs)), any(map(is_on_device, outputs))
        run, self.in_backward = torch.autograd.graph._engine_run_backward, is_here
        options = {"allow_unreachable": True, "accumulate_grad": name != "grad"}
        try:
            with self if is_here else nullcontext():
                result = run(outputs, seeds, bool(kwargs.get("retain_graph")), False, inputs, **options)
        finally:
            self.in_backward = False
        return self.mark(result) if is_here else result

    def upload(self):
        if self.kind == "cuda":  # MPS has no other way to take values.
            self.sync("a blocking copy to the device")

    def move(self, func, name, args, kwargs):
        tensor, options = args[0], [*args[1:], *kwargs.values()]
        named = (option for option in options if isinstance(option, str | torch.device | Tensor))
        target = next(named, None if name == "to" else name)
        if str(target) == "meta":
            return func(*args, **kwargs)
        dtype = next((option for option in options if isinstance(option, torch.dtype)), getattr(target, "dtype", None))
        was_here = is_on_device(tensor)
        is_here = (
            was_here
            if target is None
            else is_on_device(target)
            if isinstance(target, Tensor)
            else self.is_named(target)
        )
        if is_here != was_here and not self.in_backward and (self.in_capture or not kwargs.get("non_blocking")):
            self.upload() if is_here else self.sync("a copy to the host")
        result = tensor.to(dtype=dtype or tensor.dtype, copy=is_here != was_here or bool(kwargs.get("copy")))
        return self.mark(result) if is_here else result

    def check(self, name, args, tensors):
        if name in READS:
            self.sync(name)
        if name in ("numpy", "__array__"):
            self.fail("numpy() of a tensor on the device")
        if name in ("__getitem__", "__setitem__"):
            if not is_on_device(args[0]):
                self.fail("a host tensor indexed or filled from the device")
            if any(index.dtype == torch.bool for index in tensors_in(args[1])):
                self.sync("a mask as an index")
            if any(index.ndim and not is_on_device(index) for index in tensors_in(args[1])):
                self.upload()
        elif name == "copy_":
            if not is_on_device(args[0]):
                self.sync("a copy to the host")
        elif any(t.ndim and not is_on_device(t) for t in tensors) and not re.search("foreach|group_tensors", name):
            self.fail(f"{name} mixes devices")


class Graph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`."""

    device = None

    def __init__(self):
        super().__init__()
        self.operations, self.signature = [], []

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        if capture_error_mode == "global":
            self.device.fail("a capture that another thread can break")
        if gc.isenabled():
            self.device.fail("a capture that the collector can break")
        self.device.in_capture = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.device.in_capture = False
        self.device.counts["captures"] += 1
        if (signature := tuple(self.signature)) in self.device.graphs:
            self.device.fail("a graph is captured again")
        self.device.graphs.add(signature)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            self.device.fail("a value is read under capture")
        result = func(*args, **kwargs or {})
        # The same operations, on the same shapes and weights, are the same graph.
        self.signature += [
            func,
            *(t.data_ptr() if isinstance(t, torch.nn.Parameter) else t.shape for t in tensors_in(args)),
        ]
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, tensors_in(result)))
        return result

    def replay(self):
        self.device.counts["calls"] += 1
        self.device.counts["replays"] += 1
        with plainly():
            for func, args, kwargs, results in self.operations:
                for kept, new in zip(results, tensors_in(func(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


class Stream:
    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, other):
        """Does nothing: every operation has finished by the time that it returns."""


def clear_probes():
    for module in (hardware, sys.modules.get("etude.engines.paged.attention")):
        for member in vars(module).values() if module else ():
            getattr(member, "cache_clear", lambda: None)()


@contextmanager
def pretending(kind, capability, gib):
    """Make Etude find such a device. Other libraries do not, so that they do not try to start it."""
    device, size = Device(kind), gib << 30
    cuda = {"is_available": kind == "cuda", "device_count": 1, "current_device": 0, "set_device": None}
    cuda |= {"get_device_capability": capability, "is_bf16_supported": kind == "cuda" and capability >= (8, 0)}
    cuda |= {"mem_get_info": (size, size), "get_per_process_memory_fraction": 1.0}
    cuda |= {"memory_reserved": 0}

    class EtudesTorch:
        def __getattr__(self, name):
            return getattr(torch, name)

    own = EtudesTorch()
    own.cuda = SimpleNamespace(**{name: lambda *_, value=value, **__: value for name, value in cuda.items()})
    own.mps = SimpleNamespace(recommended_max_memory=lambda: size)
    own.cuda.empty_cache = own.mps.empty_cache = lambda: device.counts.update(["emptied"])
    replaced = {
        "etude.models.hardware.torch": own,
        "torch.backends.mps.is_available": lambda: kind == "mps",
        "torch.backends.cuda.is_flash_attention_available": lambda: True,
        "torch.cuda.graph_pool_handle": lambda: None,
        "torch.cuda.CUDAGraph": type("CUDAGraph", (Graph,), {"device": device}),
        "torch.cuda.Stream": Stream,
        "torch.cuda.current_stream": Stream,
        "torch.cuda.stream": nullcontext,
    }
    # A saved tensor is described outside the mode and a recomputed one inside it, so their devices seem to differ.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        kernels = SimpleNamespace(attend=paged_attention, rotate=rotate, gate=gate)
        stack.enter_context(pytest.MonkeyPatch.context()).setitem(sys.modules, "etude.engines.triton_kernels", kernels)
        stack.enter_context(patch.dict(checks, default=lambda tensor: {"shape": tensor.shape}))
        stack.callback(clear_probes)
        clear_probes()
        yield stack.enter_context(device)


@contextmanager
def stand_in(card):
    """Yields the device, and fails at the end if it has found a fault."""
    from etude.engines import scheduler
    from etude.engines.paged.layouts import Decode

    advance, choose = Decode.advance, scheduler.choose

    def begin_step(*arguments):
        device.in_step = True
        device.counts["steps"] += 1
        return advance(*arguments)

    def end_step(*arguments):
        chosen, device.in_step = choose(*arguments), False
        return chosen

    with (
        pretending(*card) as device,
        patch.object(Decode, "advance", begin_step),
        patch.object(scheduler, "choose", end_step),
    ):
        yield device
    assert not device.faults, dict(device.faults)
