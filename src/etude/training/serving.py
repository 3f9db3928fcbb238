"""The vLLM server that the settings name: one that runs already, or one to start."""

import shlex
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from etude.config import Config
from etude.engines.vllm.adapters import adapts_vision, why_unservable
from etude.engines.vllm.images import image_flags
from etude.engines.vllm.process import ManagedServer, flags, variables
from etude.engines.vllm.server import Server
from etude.errors import EtudeError
from etude.models.adapters import adapts_experts, largest_rank
from etude.models.hardware import choose_dtype
from etude.models.memory import Workload, server_bytes
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.utils.console import note
from etude.utils.seeds import derive_seed

if TYPE_CHECKING:
    from etude.engines.vllm.client import Client


def check_engine(config: Config, sources: Sequence[ModelSource]) -> None:
    """Check the engine's settings as far as is possible before any weights load. `sources` has each policy's model."""
    settings = config.engine
    if not settings.is_vllm:
        return
    if len(sources) > 1 and (len({source.home for source in sources}) > 1 or not sources[0].will_have_adapter):
        raise EtudeError("vLLM holds one model, so roles' own policies must be adapters on it. Set optim.lora_rank.")
    if sources[0].quantized_by and not sources[0].will_have_adapter:
        raise EtudeError(
            f"vLLM would hold {sources[0].name} in {sources[0].quantized_by}, and could not take its trained weights. "
            "Set optim.lora_rank=16, or name the checkpoint that it was made from."
        )
    if settings.url:
        with closing(_client(config)) as client:
            client.get("/v1/models")
    elif not sources[0].home:
        raise EtudeError("vLLM loads a model by its name or folder, and this one has neither. Save it, and name that.")
    elif not shutil.which(program := _command(config)[0]):
        raise EtudeError(
            f"engine.command starts with '{program}', which is not a program that can run. Install vLLM, best in an "
            "environment of its own, and set engine.command='PATH/bin/vllm serve'. Or name a server in engine.url."
        )


def open_server(config: Config, source: ModelSource, policies: Sequence[Policy], workload: Workload) -> Server:
    settings, policy = config.engine, policies[0]
    if reason := why_unservable(policy.model):
        raise EtudeError(f"{reason}. Use a plain LoRA adapter, or sample in process, without engine.use or engine.url.")
    if source.prompter.sees and adapts_vision(policy.model):
        raise EtudeError(
            f"vLLM would leave out the adapter's layers in the vision tower of {source.name}. Adapt only the language "
            "model, with optim.freeze_vision=true, or train all weights, or sample in process."
        )
    rank = largest_rank(policy.model) if policy.has_adapter else 0
    needed = (
        flags(rank, len(policies), adapts_experts(policy.model)) + ["--trust-remote-code"] * config.trust_remote_code
    )
    needed += image_flags(source.prompter)
    assignments = [f"{name}={value}" for name, value in variables(rank).items()]
    start_it = f"Start it as: {shlex.join([*assignments, 'vllm', 'serve', source.home or 'MODEL', *needed])}"
    parent = Path(settings.folder or config.out).expanduser().absolute()
    folder = parent / f".vllm-{derive_seed(config.out):x}"
    if settings.url:
        return Server(_client(config), source.prompter, folder, start_it)

    dtype = policy.dtype
    if rank and dtype.itemsize > 2 and policy.device.type == "cuda":  # Its LoRA kernels take only 16 bits.
        dtype = choose_dtype("auto", policy.device, fp16_is_safe=True)
    needed += ["--dtype", str(dtype).removeprefix("torch."), "--max-model-len", "auto"]
    needed += ["--gpu-memory-utilization", f"{_share(workload, policy):.3f}"]
    needed += ["--enable-sleep-mode"] * (policy.device.type == "cuda")
    # The user's own flags come last, and so win.
    command = _command(config)
    cut = next((place for place, word in enumerate(command) if word.startswith("--")), len(command))
    log = Path(config.out, "vllm.log" if policy.processes.is_main else f"vllm-{policy.processes.rank}.log")
    note(f"Starting vLLM. Its messages go to {log}.")
    words = [*command[:cut], source.home or "", *needed, *command[cut:]]
    managed = ManagedServer(words, rank, policy.device, log, settings.variables)
    return Server(_client(config, managed), source.prompter, folder, f"See {log}.", managed)


def _share(workload: Workload, policy: Policy) -> float:
    """The server's planned memory as vLLM's `--gpu-memory-utilization`: a share of the GPU's, or the machine's."""
    is_gpu = policy.device.type == "cuda"
    total = torch.cuda.get_device_properties(policy.device).total_memory if is_gpu else psutil.virtual_memory().total
    return float(min(1.0, server_bytes(workload) / total))


def _client(config: Config, managed: ManagedServer | None = None) -> "Client":
    from etude.clients.connections import key_in
    from etude.engines.vllm.client import Client

    limits = config.engine.timeout, config.engine.retries
    if not managed:
        root = (config.engine.url or "").rstrip("/").removesuffix("/v1")
        return Client(root, *limits, key_in("VLLM_API_KEY"), tell=note)
    client = Client("http://localhost", *limits, managed.key, tell=note, socket=managed.socket)
    client.when_down = f"See {managed.log}."
    return client


def _command(config: Config) -> list[str]:
    try:
        return shlex.split(config.engine.command)
    except ValueError as error:
        raise EtudeError(f"Cannot read engine.command: {str(error).lower()}.") from None
