"""The epochs of a run: stop when it no longer gains, keep the best, and survive being killed."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from edgevid.datasets import Clip
from edgevid.errors import DataError, UsageError, VideoError
from edgevid.progress import track
from edgevid.training.finetune.batches import Batches
from edgevid.training.finetune.descent import Descent
from edgevid.training.finetune.frames import Frames
from edgevid.training.finetune.job import Job
from edgevid.training.finetune.learner import Learner
from edgevid.training.finetune.saved import Saved
from edgevid.training.finetune.workers import each_clip, load
from edgevid.training.loss import clip_weights, losses, score, targets_of

SAVE_EVERY_S = 120.0  # within an epoch; the end of each is always saved
T = TypeVar("T")
log = logging.getLogger(__name__)


class Epoch(NamedTuple):
    """Epoch 0 is the model before any step. None stands for what was not measured."""

    loss: float | None  # the mean of its steps
    reserved_loss: float | None = None  # on the clips that decide when to stop
    reserved_score: float | None = None  # top-1, or mAP


@dataclass
class Progress:
    """All that a run needs, beside its weights and its optimiser, to go on."""

    step: int = 0
    loss: float = 0.0  # summed over this epoch's steps so far
    epochs: list[tuple[Any, ...]] = field(default_factory=list)  # the fields of each Epoch
    best_epoch: int = 0
    best_loss: float = math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Run:
    def __init__(self, job: Job, learner: Learner) -> None:
        self._job, self._learner = job, learner
        self._named: set[str] = set()
        self.progress = Progress()

    def train(
        self,
        batches: Batches,
        frames: Frames,
        reserved: Sequence[Clip],
        saved: Saved,
        state: dict[str, Any],
    ) -> None:
        """Go on from `state`, and leave the learner with the weights of its best epoch."""
        job, each = self._job, batches.steps_an_epoch
        descent = Descent(self._learner, job, each)
        if "progress" in state:
            descent.restore(state.pop("descent"))
            self.progress = Progress(**state.pop("progress"))
            self._say(f"Resuming from {saved.path}, {self.progress.step / each:.3g} epochs in.")
        elif job.plan.new_parts or not reserved:
            self.progress.epochs.append((None,))
        else:
            self._end_epoch(None, frames, reserved)
        progress, steps = self.progress, each * job.settings.epochs

        def save() -> None:
            if job.ranks.leads:
                saved.write(
                    {
                        "plan": dataclasses.asdict(job.plan),
                        "learner": self._learner.state_dict(),
                        "descent": descent.state(),
                        "progress": vars(progress),
                    }
                )

        save()
        self._say(f"The run is kept in {saved.path} until it ends: the same command resumes it.")
        with contextlib.closing(load(batches, range(progress.step, steps), job.workers)) as loaded:
            while progress.step < steps and not self._stalled():
                left = range(progress.step, len(progress.epochs) * each)
                for step in self._track(left, f"Epoch {len(progress.epochs)}", len(left)):
                    batch = next(loaded)
                    for fault in batch.faults:
                        self._name(fault)
                    progress.loss += self._finite(descent.step(step, batch))
                    progress.step += 1
                    if step != left[-1] and time.monotonic() - saved.written_at > SAVE_EVERY_S:
                        save()
                with descent.averaged():
                    self._end_epoch(progress.loss / each, frames, reserved)
                save()
        self._learner.network.load_state_dict(progress.best_weights)

    @torch.no_grad()
    def logits(self, frames: Frames, clips: Sequence[Clip]) -> tuple[list[Clip], Tensor]:
        """The clips that decode, and what `predict` would give for each."""
        job = self._job
        rows: list[list[float] | None] = []
        self._learner.eval()
        places = job.ranks.share(range(len(clips)))
        loaded = each_clip(frames.as_predicted, job.ranks.share(clips), job.workers)
        for place, pictures in zip(
            places, self._track(loaded, "Scoring", len(places)), strict=True
        ):
            if isinstance(pictures, VideoError):
                self._name(str(pictures))
                rows.append(None)
                continue
            if job.shuffle:
                pictures = job.generator("disorder", place).permutation(pictures)
            window = torch.from_numpy(pictures)[None].to(job.ranks.device)
            rows.append(self._learner(window)[0].tolist())
        found = list(zip(clips, job.ranks.gather(rows), strict=True))
        return [c for c, row in found if row], torch.tensor([row for _, row in found if row])

    def _end_epoch(self, loss: float | None, frames: Frames, reserved: Sequence[Clip]) -> None:
        progress, output, epoch = self.progress, self._job.output, Epoch(loss)
        words = [] if loss is None else [f"loss {loss:.4f}"]
        if reserved:
            clips, logits = self.logits(frames, reserved)
            if not clips:
                raise DataError(f"{reserved[0]} and others no longer decode. Put them back.")
            targets = targets_of(clips, output)
            found = float((clip_weights(clips, output) * losses(logits, targets, output)).mean())
            epoch = Epoch(loss, self._finite(found), right := score(logits, targets, output))
            words.append(f"on {len(clips)} reserved clips, loss {found:.4f} and score {right:.1%}")
        if not reserved or found < progress.best_loss:
            weights = self._learner.network.state_dict()
            progress.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}
            progress.best_epoch = len(progress.epochs)
            progress.best_loss = found if reserved else math.inf
        self._say(f"Epoch {len(progress.epochs)}: {'; '.join(words)}.")
        progress.epochs.append(tuple(epoch))
        progress.loss = 0.0

    def _stalled(self) -> bool:
        idle = len(self.progress.epochs) - 1 - self.progress.best_epoch
        return 0 < self._job.settings.patience <= idle

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise UsageError(
                f"The loss became {loss} at a learning rate of "
                f"{self._job.settings.learning_rate:g}. Give a lower --learning-rate, and --force."
            )
        return loss

    def _track(self, items: Iterable[T], title: str, total: int) -> Iterable[T]:
        return track(items, title, total * self._job.ranks.leads)

    def _say(self, text: str) -> None:
        if self._job.ranks.leads:
            log.info("%s", text)

    def _name(self, fault: str) -> None:
        if fault not in self._named:
            self._named.add(fault)
            log.warning("Skipped: %s", fault)
