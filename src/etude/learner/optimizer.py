"""AdamW on a policy's fp32 masters, with clipping."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.learner.steering import Slopes
from etude.models.adam import adamw, drop_momentum, moments, moments_of, restore_moments
from etude.models.policy import Policy
from etude.types import State

# One bad batch must not end a run, since resuming would meet it again.
MAX_SKIPPED = 3
# Slopes are estimated from one in so many columns of a matrix this wide, which makes them cheap beside the step.
THINNING, WIDE = 8, 512
# In fp16 the loss is scaled up, so that small gradients do not round to zero. The scale doubles every so many steps.
FIRST_SCALE, MAX_SCALE, GROWTH_STEPS = 2.0**12, 2.0**24, 100


class Overflow(Exception):
    """The gradient passed fp16's range and was dropped. The loss scale is now lower, so compute it again."""


class Optimizer:
    def __init__(
        self,
        policy: Policy,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        max_norm: float = 1,
        epsilon: float = 1e-8,
        kind: str = "adamw",
    ) -> None:
        self._policy = policy
        self._max_norm = max_norm
        self._skipped = 0
        self.steps_begun = 0
        self._scales = policy.dtype == torch.float16
        self._loss_scale, self._steps_at_scale = FIRST_SCALE if self._scales else 1.0, 0
        masters = list(policy.masters.values())
        tables = {id(module.weight) for module in policy.model.modules() if isinstance(module, torch.nn.Embedding)}
        self._adam = adamw(
            kind,
            [
                {"params": [master for master in masters if master.ndim > 1], "weight_decay": weight_decay},
                {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
            ],
            [master for name, master in policy.masters.items() if id(policy.trained[name]) in tables],
            betas=betas,
            eps=epsilon,
        )

    def backward(self, loss: Tensor) -> None:
        """Backpropagate a micro-batch's loss, and add its gradients to the others' in fp32."""
        (loss * self._loss_scale if self._scales else loss).backward()
        self._policy.collect_gradients()

    def coast(self, rate: float) -> None:
        """Step on a gradient of zero, so that the momentum and the weight decay go on."""
        for master in self._policy.masters.values():
            master.grad = torch.zeros_like(master)
        self.step(rate)

    def step(self, rate: float | Callable[[Slopes], float]) -> float:
        """Apply and clear the gradient. Returns its norm before clipping, or NaN if it had to be skipped."""
        norm = self._policy.combine_gradients() / self._loss_scale
        grads = [master.grad for master in self._policy.masters.values() if master.grad is not None]
        if not math.isfinite(norm):
            self._adam.zero_grad()
            if self._scales and self._loss_scale > 1 / FIRST_SCALE:
                self._loss_scale, self._steps_at_scale = self._loss_scale / 4, 0
                raise Overflow
            self._loss_scale = FIRST_SCALE if self._scales else 1.0  # The scale was not the cause.
            self._skipped += 1
            if self._skipped >= MAX_SKIPPED:
                raise EtudeError(
                    f"The gradient was not finite {MAX_SKIPPED} times in a row, and was not applied. Check the "
                    "rewards' scale and any objective of your own, or try a lower optim.lr in a new `out`."
                )
            return math.nan
        self._skipped = 0
        self.steps_begun += 1
        shrink = self._max_norm / norm if 0 < self._max_norm < norm else 1.0
        if shrink < 1 or self._scales:
            torch._foreach_mul_(grads, shrink / self._loss_scale)
        self._steps_at_scale += 1
        if self._scales and self._steps_at_scale % GROWTH_STEPS == 0:
            self._loss_scale = min(2 * self._loss_scale, MAX_SCALE)
        if callable(rate):
            rate = rate(Slopes(*(slope / shrink for slope in self._slopes())))
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        self._policy.refresh()
        return norm

    def reset(self) -> None:
        """Forget Adam's moments."""
        self._adam.state.clear()

    def drop_momentum(self) -> None:
        drop_momentum(self._adam)

    @torch.no_grad()
    def _slopes(self) -> list[float]:
        """The gradient's products with itself and with the momentum, over the scale that Adam is about to use."""
        (beta1, beta2), epsilon = self._adam.defaults["betas"], self._adam.defaults["eps"]
        totals = torch.zeros(2, device=self._policy.device)
        # torch's fused optimiser keeps its counts on the device, and each read would wait for it.
        steps = [torch.as_tensor(adam_state["step"]) for adam_state in self._adam.state.values()]
        counts = dict(zip(self._adam.state, torch.stack(steps).tolist(), strict=True)) if steps else {}
        for master in self._policy.masters.values():
            if master.grad is None or not master.numel():
                continue
            # Columns, since a sharded weight is split by rows.
            width = master.shape[-1] if master.ndim else 1
            part = (..., slice(width // THINNING)) if master.ndim > 1 and width >= WIDE else ...
            grad, adam_state = master.grad[part].contiguous(), moments_of(self._adam, master)
            count = counts.get(master, 0) + 1
            mean, square = grad * (1 - beta1), grad.square().mul_(1 - beta2)
            if adam_state:
                mean.add_(adam_state["exp_avg"][part], alpha=beta1)
                square.add_(adam_state["exp_avg_sq"][part], alpha=beta2)
            scaled = grad / square.div_(1 - beta2**count).sqrt_().add_(epsilon)
            products = (scaled * grad).sum(), (scaled * mean).sum() / (1 - beta1**count)
            totals += torch.stack(products) * (master.numel() / grad.numel())
        parts = self._policy.processes.gather(totals.tolist())
        return [sum(slopes) for slopes in zip(*parts, strict=True)] if self._policy.is_sharded else parts[0]

    def state(self) -> State:
        scaling = {"loss_scale": [self._loss_scale, self._steps_at_scale]} if self._scales else {}
        return moments(self._adam, self._policy.masters) | scaling

    def restore(self, state: State) -> None:
        restore_moments(self._adam, self._policy.masters, state)
        if self._scales and "loss_scale" in state:  # The run may have begun on a card with bf16.
            self._loss_scale, self._steps_at_scale = state["loss_scale"]
