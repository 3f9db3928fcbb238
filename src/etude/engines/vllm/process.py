"""A vLLM server of our own, on the trainer's GPU."""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from etude.clients.connections import Connections
from etude.clients.retries import Outage, Refusal
from etude.errors import EtudeError
from etude.utils.secrets.scrubbing import copy_scrubbed, remember, scrubbed
from etude.utils.secrets.variables import NETWORK, child_variables
from etude.utils.threads import in_thread

if TYPE_CHECKING:
    from etude.engines.vllm.client import Client

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# The variables of vLLM, the hub, and the GPU's libraries and compilers. Not a launcher's, such as RANK: vLLM would
# take them for its own, and try to join the trainer's job.
NEEDED = """
    VLLM_* HF_* HF_TOKEN HUGGING_FACE_HUB_TOKEN HUGGINGFACE_* TRANSFORMERS_* TOKENIZERS_* TIKTOKEN_* MODELSCOPE_*
    CUDA* CUDNN_* CUBLAS_* NVIDIA_* NVCC_* NCCL_* GLOO_* ROCM_* ROCR_* HIP_* HSA_* RCCL_* ONEAPI_* ZE_* TPU_* KMP_*
    TORCH_* TORCHINDUCTOR_* TORCHDYNAMO_* PYTORCH_* TRITON_* FLASHINFER_* CC CXX CPATH
    *_INCLUDE_PATH LIBRARY_PATH MAX_JOBS
"""
START_SECONDS = 1800
HEALTH_SECONDS = LAST_LINES_SECONDS = 5
# A script that runs the server. Its input closes when the trainer ends, even by a kill, and it then ends the server.
# The last word of the command is the server's socket.
KEEPER = """
import os, shutil, signal, subprocess, sys, threading, time
signal.signal(signal.SIGTERM, lambda *_: None)
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
def end():
    shutil.rmtree(os.path.dirname(sys.argv[-1]), ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
def stop():
    os.read(0, 1)
    server.terminate()
    time.sleep(20)
    end()
threading.Thread(target=stop, daemon=True).start()
server.wait()
end()
"""


def becomes_healthy(keeper: subprocess.Popen[bytes], connections: Connections, timeout: float, pause: float) -> bool:
    """Wait for a server to answer. False if it ends first, or has not answered after `START_SECONDS`."""
    deadline = time.monotonic() + START_SECONDS
    while keeper.poll() is None and time.monotonic() < deadline:
        try:
            connections.request("/health", None, timeout)
            return True
        except (Outage, Refusal):
            time.sleep(pause)
    return False


def flags(lora_rank: int, adapters: int, adapts_experts: bool = False) -> list[str]:
    """The `vllm serve` flags that training needs. The server also needs the environment from `variables`."""
    words = ["--logprobs-mode", "processed_logprobs"]
    if lora_rank:
        rank = next((rank for rank in LORA_RANKS if rank >= lora_rank), lora_rank)
        words += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(adapters)]
        words += ["--enable-mixed-moe-lora-format"] * adapts_experts
    return words


def variables(lora_rank: int) -> dict[str, str]:
    return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"} if lora_rank else {"VLLM_SERVER_DEV_MODE": "1"}


class ManagedServer:
    """A vLLM process on a socket in a private folder, since its key does not guard routes such as /collective_rpc."""

    def __init__(
        self, words: list[str], lora_rank: int, device: torch.device, log: Path, passed_on: Sequence[str] = ()
    ) -> None:
        """`words` is the command. `passed_on` names the user's variables that the server needs, besides the usual."""
        self.log = log
        remember(key := secrets.token_urlsafe(32))
        environment = child_variables(*NEEDED.split(), *NETWORK, *passed_on)
        environment |= variables(0) | variables(lora_rank) | {"VLLM_NO_USAGE_STATS": "1", "VLLM_API_KEY": key}
        if device.type == "cuda":
            index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
            torch.cuda.empty_cache()
        log.parent.mkdir(parents=True, exist_ok=True)
        self._file = log.open("w", encoding="utf-8")
        self.key, self.socket = key, os.path.join(tempfile.mkdtemp(prefix="etude-"), "vllm")
        words = [*words, "--uds", self.socket]
        print(scrubbed(shlex.join(words)), file=self._file, flush=True)
        self._keeper: Any = subprocess.Popen(
            [sys.executable, "-c", KEEPER, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
        self._copying = in_thread(self._copy_output)

    def _copy_output(self) -> None:
        with self._file, self._keeper.stdout:
            copy_scrubbed(self._keeper.stdout, self._file)

    def wait_until_ready(self, client: "Client") -> None:
        if becomes_healthy(self._keeper, client.connections, HEALTH_SECONDS, pause=0.25):
            return
        self.stop()
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        cause = next((line for line in lines if "Error:" in line or "error:" in line), lines[-1])
        raise EtudeError(f"vLLM did not start ({cause.strip():.400}). Its messages are in {self.log}.")

    def stop(self) -> None:
        self._keeper.stdin.close()
        self._keeper.wait()
        wait([self._copying], LAST_LINES_SECONDS)
