"""The engine that samples from a vLLM server. It sends token ids, and gets token ids and log-probabilities."""

from collections.abc import Sequence

from etude.clients.retries import Refusal
from etude.engines.request import Request, open_requests
from etude.engines.vllm.server import Server
from etude.errors import EtudeError
from etude.models.policy import Policy
from etude.types import Rollout, Row, Sampling
from etude.utils.seeds import derive_seed

# vLLM refuses more stop strings. A request still ends at any of its own, whatever the server goes on to sample.
MAX_STOP_TEXTS = 4


class VllmEngine:
    """An engine that sends a request for each rollout, with its own seed. The server's prefix cache shares prompts."""

    def __init__(self, server: Server, name: str, policy: Policy) -> None:
        self._server = server
        self._name = name
        self._policy = policy
        self._version = 0

    def sync(self, version: int) -> None:
        self._version = version
        self._server.publish(self._name, self._policy, version)

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        opened = open_requests(rollouts, self._policy, sampling, pause_at, self._version)
        requests = [request for request in opened if request.remaining]
        client = self._server.client

        def probe() -> None:
            client.request("/v1/completions", self._body(requests[0], sampling) | {"prompt": [0], "max_tokens": 1})

        outcomes = client.each(lambda request: self._extend(request, sampling), requests, probe)
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Refusal):
                request.rollout.finish = "stop"
                request.rollout.refusal = f"vLLM refused a request ({outcome}). {client.advice(outcome)}"

    def _body(self, request: Request, sampling: Sampling) -> Row:
        body: Row = {
            "model": self._server.served[self._name],
            "prompt": request.sequence,
            "max_tokens": request.remaining,
            # A continuation must not repeat its prefix's draws.
            "seed": derive_seed(request.rollout.seed, len(request.rollout.tokens)) >> 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            # What is left out takes the model's own default.
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "watermarking": False,
            "ignore_eos": True,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }
        if request.stop_texts:
            body |= {"stop": list(request.stop_texts[:MAX_STOP_TEXTS]), "skip_special_tokens": False}
        return body

    def _extend(self, request: Request, sampling: Sampling) -> None:
        """Ask until the request is done, since a server may end a reply early, at a stop token or its own limit."""
        client = self._server.client
        while not request.done:
            reply = client.parsed(client.request("/v1/completions", self._body(request, sampling)))
            try:
                [choice] = reply["choices"]
                for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                    request.append(int(token), float(logprob))
            except (KeyError, TypeError, ValueError):
                raise EtudeError(
                    f"{client.url} did not return token ids with their log-probabilities. Is it a recent vLLM?"
                ) from None
            if not request.done and (choice.get("finish_reason") == "abort" or not choice["token_ids"]):
                raise EtudeError(
                    f"vLLM at {client.url} ended a reply early, with the reason '{choice.get('finish_reason')!s:.40}'. "
                    "Is another run using it?"
                )
