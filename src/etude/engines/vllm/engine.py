"""Token ids in, token ids and log-probabilities out."""

from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

from etude.engines.sampling import Job, open_jobs
from etude.engines.vllm.server import Server
from etude.errors import EtudeError
from etude.models.policy import Policy
from etude.seeds import derive_seed
from etude.types import Rollout, Sampling

# As many as vLLM runs at once by default on most GPUs. More would only wait there, against their deadline.
IN_FLIGHT = 256


class VllmEngine:
    """A request for each rollout, so that each has its own seed. The server's prefix cache shares their prompt."""

    def __init__(self, server: Server, name: str, policy: Policy) -> None:
        self._server = server
        self._name = name
        self._policy = policy
        self._version = 0

    def sync(self, version: int) -> None:
        self._version = version
        self._server.publish(self._name, self._policy, version)

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        jobs = [job for job in open_jobs(rollouts, self._policy, sampling, pause_at, self._version) if job.room]
        if not jobs:
            return
        with ThreadPool(min(IN_FLIGHT, len(jobs))) as pool:
            list(pool.imap_unordered(lambda job: self._extend(job, sampling), jobs))

    def _extend(self, job: Job, sampling: Sampling) -> None:
        request = {
            "model": self._server.served[self._name],
            "prompt": job.sequence,
            "max_tokens": job.room,
            # A continuation must not repeat its prefix's draws.
            "seed": derive_seed(job.rollout.seed, len(job.rollout.tokens)) >> 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            # What is left out takes the model's own default.
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(job.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }
        if job.stop_texts:
            request |= {"stop": list(job.stop_texts), "skip_special_tokens": False}
        client = self._server.client
        reply = client.post("/v1/completions", request)
        try:
            [choice] = reply["choices"]
            for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                job.append(int(token), float(logprob))
        except (KeyError, TypeError, ValueError):
            raise EtudeError(
                f"{client.url} did not return token ids with their log-probabilities. Is it a recent vLLM?"
            ) from None
        if not job.done:
            raise EtudeError(
                f"vLLM at {client.url} ended a reply early, with the reason '{choice.get('finish_reason')!s:.40}'. "
                "Is another run using it, or is its --max-model-len under a prompt plus rollout.max_tokens?"
            )
