"""One step of gradient descent on a batch, in one process or several."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from edgevid.training.finetune.batches import Batch
from edgevid.training.finetune.job import Job
from edgevid.training.finetune.learner import Learner
from edgevid.training.loss import losses

NEW_RATE = 10  # of layers that are new, as a multiple of the learning rate
WEIGHT_DECAY = 0.05
MAX_GRADIENT = 20.0  # of its norm, as in TRN
_WARM_UP = 0.05  # the share of the steps over which the rate rises
_AVERAGED_EPOCHS, _AVERAGED_STEPS = 2, 2000  # the running average spans the shorter


class Descent:
    """AdamW on a cosine schedule, with a running average of the weights.

    New layers get the first epoch to themselves: their noise would spoil what the others know.
    """

    def __init__(self, learner: Learner, job: Job, steps_an_epoch: int) -> None:
        self._learner, self._job = learner, job
        self._steps = steps_an_epoch * job.settings.epochs
        self._wait = min(steps_an_epoch, self._steps // 10) if job.plan.new_parts else 0
        self._span = min(_AVERAGED_EPOCHS * steps_an_epoch, _AVERAGED_STEPS)
        ranks = job.ranks
        self._model: nn.Module = learner
        if ranks.count > 1:
            self._model = _create_distributed_model(learner)
        groups = [
            {"params": part, "is_new": is_new, "weight_decay": WEIGHT_DECAY * decays}
            for is_new, parameters in enumerate(learner.parameters_by_age(job.plan.new_parts))
            for decays in (False, True)
            if (part := [p for p in parameters if (p.ndim > 1) == decays])
        ]
        self._live = [
            tensor
            for tensor in learner.state_dict(keep_vars=True).values()
            if tensor.requires_grad or (tensor.is_floating_point() and tensor.ndim == 1)
        ]
        self._average = [tensor.detach().clone() for tensor in self._live]
        self._optimiser = torch.optim.AdamW(groups, fused=True)
        self._scaler = torch.amp.GradScaler(
            ranks.device.type, enabled=learner.half_type == torch.float16
        )

    def step(self, index: int, batch: Batch) -> float:
        """Return the mean loss of the whole batch, over all ranks."""
        job, ranks = self._job, self._job.ranks
        for group in self._optimiser.param_groups:
            first, times = (0, NEW_RATE) if group["is_new"] else (self._wait, 1)
            group["lr"] = job.settings.learning_rate * times * self._rate(index, first)
        # A TRN draws its tuples from this, and all ranks must draw the same.
        torch.manual_seed(job.generator("tuples", index).integers(2**63))
        clips, targets, weights, keep = (tensor.to(ranks.device) for tensor in batch[:4])
        self._learner.train()
        each = losses(self._model(clips, keep), targets, job.output)
        loss = (weights * each).sum() / job.settings.batch

        self._optimiser.zero_grad()
        self._scaler.scale(loss * ranks.count).backward()  # the ranks' gradients are averaged
        self._scaler.unscale_(self._optimiser)
        nn.utils.clip_grad_norm_(self._learner.parameters(), MAX_GRADIENT)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        for average, live in zip(self._average, self._live, strict=True):
            average.lerp_(live.detach(), max(1 / self._span, 3 / (index + 3)))
        return float(ranks.sum(loss.detach()))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the learner the running average, which is what is scored and kept."""
        self._exchange()
        yield
        self._exchange()

    def state(self) -> dict[str, Any]:
        return {
            "optimiser": self._optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
            "average": self._average,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        for average, saved in zip(self._average, state["average"], strict=True):
            average.copy_(saved)

    @torch.no_grad()
    def _exchange(self) -> None:
        for index, live in enumerate(self._live):
            average, self._average[index] = self._average[index], live.detach().clone()
            live.copy_(average)

    def _rate(self, index: int, first: int) -> float:
        rise = (index + 1 - first) / max(_WARM_UP * self._steps, 1)
        return min(max(rise, 0), 1) * (1 + math.cos(math.pi * index / self._steps)) / 2


def _create_distributed_model(module: nn.Module) -> nn.Module:
    """Wrap `module` so that gradients are averaged and no forward pass broadcasts its buffers."""
    # torch 2.16 deprecates broadcast_buffers, and torch 2.11 does not have its replacement.
    parameters = inspect.signature(nn.parallel.DistributedDataParallel).parameters
    name = "forward_sync_buffers" if "forward_sync_buffers" in parameters else "broadcast_buffers"
    options: dict[str, Any] = {name: False}
    return nn.parallel.DistributedDataParallel(module, **options)
