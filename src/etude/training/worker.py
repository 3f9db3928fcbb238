"""One policy, with the engine that samples from it and the learner that trains it."""

import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from operator import add
from pathlib import Path

from torch import Tensor

from etude.config import Config
from etude.engines import kernels, make_engine
from etude.engines.data_parallel import DataParallelEngine
from etude.engines.local import LocalEngine
from etude.engines.vllm.companion import WithHiddenStates, check_agreement
from etude.engines.vllm.engine import VllmEngine
from etude.engines.vllm.server import Server
from etude.engines.vllm.truncation import log_kept
from etude.learner.correction import Correction, Regularisers
from etude.learner.distributed_scoring import DistributedScorer
from etude.learner.imitation import ImitationLearner
from etude.learner.learner import Learner
from etude.learner.optimizer import Optimizer
from etude.learner.scoring import Scorer
from etude.learner.steering import TARGET, SteeredRate
from etude.models.compatibility import probe_tokens
from etude.models.hardware import keep_freed_memory
from etude.models.memory import Workload, plan
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.protocols import Objective
from etude.training.optimizing import schedule_of
from etude.types import Engine, Sample, Sampling, State
from etude.utils.console import note

# The mean distance between two programs' log-probabilities that rounding explains, and that 4-bit weights do.
ROUNDING_GAP, QUANTIZED_GAP = 0.25, 1.5


class PolicyWorker:
    """Every process has a worker for each policy. The main process calls the public methods, and all take part."""

    def __init__(
        self,
        config: Config,
        name: str,
        source: ModelSource,
        policy: Policy,
        workload: Workload,
        server: Server | None = None,
    ) -> None:
        self.source, self.policy = source, policy
        self._config, self._processes, self._server = config, policy.processes, server
        self._plan = plan(workload)
        self.micro_batch_tokens = self._plan.micro_batch_tokens
        self._processes.register(self)
        self._distributed_scorer = DistributedScorer(policy, self.micro_batch_tokens)
        # Decoding cannot gather shards for every token, so it gets a whole copy.
        self._sampler = source.load_sampler() if policy.is_sharded and not server else policy
        sizes = self._plan.cache_tokens, self._plan.taped_tokens, self._plan.taped_logits
        self.engine: Engine = VllmEngine(server, name, policy) if server else make_engine(self._sampler, *sizes)
        self._local = self.engine if isinstance(self.engine, LocalEngine) else None
        if self._processes.size > 1 and not (server and config.engine.url):
            self.engine = DataParallelEngine(self.engine, self._processes)
        if server:
            self.engine = WithHiddenStates(self.engine, self._distributed_scorer.last_states)
        self.learner: Learner | None = None
        if policy.masters:
            optim = config.optim
            betas = optim.betas[0], optim.betas[1]
            self._optimizer = Optimizer(
                policy, betas, optim.weight_decay, optim.max_grad_norm, optim.epsilon, optim.use
            )
            self.imitator = ImitationLearner(policy, self._scorer(1.0), self._optimizer)
        if policy.device.type == "cpu":
            keep_freed_memory(self._plan.keeps_freed)

    def introduce(self, name: str | None) -> None:
        """Tell the user where the model runs, and of anything that slows it."""
        policy, size = self.policy, self._processes.size
        how = f" {size} processes train it, with {'FSDP' if policy.is_sharded else 'DDP'}." if size > 1 else ""
        note(f"{name} on {policy.device}, in {str(policy.dtype).removeprefix('torch.')}.{how}")
        if policy.why_unsupported:
            note(f"This model takes the general path, which is slower, because {policy.why_unsupported}.")
        is_plain = self._local and policy.device.type == "cpu" and policy.dtype in kernels.TYPE_FLAGS
        if is_plain and sys.platform == "linux" and kernels.is_wanted() and not kernels.library(policy.dtype):
            note("Steps will be slower, since gcc is missing or could not compile the CPU's kernels.")
        if policy.masters and self._plan.recomputes and self._config.optim.gradient_checkpointing == "auto":
            note("Gradient checkpointing is on, since the update would not fit without it.")

    def check_server(self) -> None:
        if self._server:
            prompt, temperature = probe_tokens(self.policy.network, 8), self._config.rollout.temperature
            gap = QUANTIZED_GAP if self._config.optim.quantize else ROUNDING_GAP
            check_agreement(self.engine, self._distributed_scorer, prompt, temperature, gap, self._server.start_it)

    def undo_cuts(self, samples: Sequence[Sample], sampling: Sampling) -> None:
        """Turn the server's log-probabilities, in place, into those before the cuts, by replaying the cuts."""
        kept = self._distributed_scorer.statistics(samples, sampling.temperature, partial(log_kept, sampling=sampling))
        for sample, shifts in zip(samples, kept, strict=True):
            sample.logprobs[:] = map(add, sample.logprobs, shifts)

    def total_logprob(self, samples: Sequence[Sample]) -> float:
        """The sum of the samples' trained tokens' log-probabilities, under the present weights."""
        return self._processes.run_on_all(self._total_logprob, [replace(sample, rollout=None) for sample in samples])

    def _total_logprob(self, samples: list[Sample]) -> float:
        scorer = Scorer(self.policy, self._config.rollout.temperature, self.micro_batch_tokens)
        scored = scorer.on_host(samples[self._processes.rank :: self._processes.size])
        return sum(self._processes.gather(sum(float(logprobs.sum()) for logprobs in scored)))

    def rest(self) -> None:
        """Free the memory that sampling holds, so that the update can use it."""
        self._processes.run_on_all(self._server.rest if self._server else self._release)

    def _release(self) -> None:
        if self._local:
            self._local.release()

    def sync(self) -> None:
        """Make the engine sample from the weights as they are now."""
        self._processes.run_on_all(self._sync)

    def _sync(self) -> None:
        if self._sampler is not self.policy:
            self._sampler.follow(self.policy)
        self.engine.sync(self.learner.version if self.learner else 0)

    def weights(self) -> dict[str, Tensor]:
        return self._processes.run_on_all(self._weights)

    def _weights(self) -> State:
        return self.policy.whole(self.policy.masters)

    def load(self, weights: dict[str, Tensor]) -> None:
        for name in self.policy.masters:  # One at a time, since each is copied on its way to the others.
            self._processes.run_on_all(self._load, {name: weights[name].detach().cpu()})

    def _load(self, weights: State) -> None:
        self.policy.load(self.policy.local_shard(weights))

    def export(self, folder: Path) -> None:
        self._processes.run_on_all(self._export, folder)

    def _export(self, folder: Path) -> None:
        self.source.export(self.policy, folder)

    def _scorer(self, temperature: float) -> Scorer:
        training_pass = self._local.training_pass if self._local and self._sampler is self.policy else None
        return Scorer(self.policy, temperature, self.micro_batch_tokens, self._plan.recomputes, note, training_pass)

    def add_learner(self, objective: Objective) -> None:
        config, optim, engine = self._config, self._config.optim, self._config.engine
        corrects = (self._server is not None or engine.depth > 0) and engine.correction != "none"
        bounds = engine.correction_cap, engine.correction_masks, engine.correction_floor
        self.learner = Learner(
            self.policy,
            objective,
            self._scorer(config.rollout.temperature),
            self._optimizer,
            schedule_of(config),
            config.rollout.max_tokens,
            optim.epochs,
            optim.minibatches,
            measures_change=config.curriculum.needs_log_ratios,
            correction=Correction(engine.correction == "token", *bounds) if corrects else None,
            steering=SteeredRate(TARGET / optim.epochs) if optim.lr == "auto" else None,
            regularisers=Regularisers(**config.objective.model_dump(include={f.name for f in fields(Regularisers)})),
        )
