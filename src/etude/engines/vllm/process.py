"""A vLLM server of our own, on the trainer's GPU."""

import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from etude.engines.vllm.client import Client
from etude.errors import EtudeError

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM would take these for its own, and try to join the trainer's job.
LAUNCHERS_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "VLLM_API_KEY")
START_SECONDS = 1800
# A script that runs the server. Its input closes when the trainer ends, even by a kill, and it then ends the server.
KEEPER = """
import os, signal, subprocess, sys, threading, time
signal.signal(signal.SIGTERM, lambda *_: None)
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
def stop():
    os.read(0, 1)
    server.terminate()
    time.sleep(20)
    os.killpg(0, signal.SIGKILL)
threading.Thread(target=stop, daemon=True).start()
server.wait()
os.killpg(0, signal.SIGKILL)
"""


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
    def __init__(self, words: list[str], lora_rank: int, device: torch.device, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS_VARIABLES)}
        environment |= variables(0) | variables(lora_rank) | {"VLLM_NO_USAGE_STATS": "1"}
        if device.type == "cuda":
            index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
            torch.cuda.empty_cache()
        words = [*words, "--host", "127.0.0.1", "--port", str(port)]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w", encoding="utf-8") as file:
            print(shlex.join(words), file=file, flush=True)
            self._keeper = subprocess.Popen(
                [sys.executable, "-c", KEEPER, *words],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._keeper.poll() is None and time.monotonic() < deadline:
            try:
                Client(self.url, 5, 0).send("/health", None)
                return
            except EtudeError:
                time.sleep(0.25)
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        cause = next((line for line in lines if "Error:" in line or "error:" in line), lines[-1])
        raise EtudeError(f"vLLM did not start ({cause.strip():.400}). Its messages are in {self.log}.")

    def stop(self) -> None:
        self._keeper.communicate()
