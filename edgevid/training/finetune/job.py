"""What is fixed before a run's first step, and is the same in every rank and worker."""

import zlib
from dataclasses import dataclass

import numpy as np

from edgevid.bundle import ModelSpec, Output
from edgevid.training.finetune.settings import Finetune
from edgevid.training.ranks import Ranks


@dataclass(frozen=True)
class Plan:
    """The model to train and the split, as plain data. Numbers are places in the training clips."""

    spec: ModelSpec
    fitted: tuple[int, ...]
    reserved: tuple[int, ...]  # decide when to stop, and which epoch to keep
    held_out: tuple[int, ...]  # only ever report; none where the data has its own
    idle_labels: tuple[str, ...]  # the classes whose stills show nothing
    new_parts: tuple[str, ...] = ()  # "head" and "input", where they have yet to learn
    frozen_score: float | None = None  # these two on the held-out clips, before fine-tuning
    single_frame_score: float | None = None


@dataclass(frozen=True)
class Job:
    plan: Plan
    settings: Finetune
    seed: int
    shuffle: bool  # a window's frames are never seen in order
    ranks: Ranks
    workers: int

    @property
    def output(self) -> Output:
        return self.plan.spec.outputs[0]

    def generator(self, purpose: str, *place: int) -> np.random.Generator:
        """Draws depend on what they are for, and never on the draws that came before.

        So a batch is the same whichever worker or rank loads it, and a run that resumes has no
        generator to restore.
        """
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode()), *place])
