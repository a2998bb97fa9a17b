"""`train --finetune`: from a starting model, or a run that was cut off, to a tuned one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from edgevid.bundle.schema import parse
from edgevid.datasets import Clip
from edgevid.errors import DeviceError, require_range
from edgevid.files import atomic, digest
from edgevid.models.checkpoint import fingerprint, save_checkpoint
from edgevid.models.network import Network
from edgevid.training.examples import Examples, busy_cuts, require_classes
from edgevid.training.finetune.augment import cropped
from edgevid.training.finetune.batches import Batches
from edgevid.training.finetune.frames import Frames, Motion
from edgevid.training.finetune.job import Job, Plan
from edgevid.training.finetune.learner import Learner
from edgevid.training.finetune.loop import Epoch, Run
from edgevid.training.finetune.saved import Saved
from edgevid.training.finetune.settings import Finetune
from edgevid.training.finetune.start import Start
from edgevid.training.finetune.workers import default_workers, for_each
from edgevid.training.loss import targets_of
from edgevid.training.ranks import Ranks
from edgevid.training.study import Scores, Trained

_SETTLING_FRAMES = 64


@dataclass(frozen=True)
class Tuning:
    """How fine-tuning went."""

    epochs: list[Epoch]  # from epoch 0, the model before any step
    kept: int  # the epoch that the checkpoint holds
    reserved_clips: int  # that chose it
    frozen_score: float | None  # on the held-out clips, of the head that it started from


def fine_tune(start: Start, ranks: Ranks, output: Path, force: bool) -> tuple[Trained, Tuning]:
    """Write the checkpoint. Until then, what the run has reached is kept beside it."""
    examples, recipe = start.examples, start.recipe
    settings = dataclasses.replace(start.settings, init=None, init_labels=None)
    settings.mirrored_labels(examples.output.labels)  # refuses a bad map before the long work
    require_range(f"The batch for {ranks.count} ranks", settings.batch, ranks.count, 65_536)
    workers = default_workers(ranks.device) if settings.workers is None else settings.workers
    saved = Saved(output, _key(start, settings))

    def begin() -> dict[str, Any]:
        if state := saved.read(force):
            return state
        saved.require_writable()
        saved.remove_frames()
        plan, network = start.prepare(workers)
        return {"plan": dataclasses.asdict(plan), "network": network.state_dict()}

    state = ranks.once(begin)
    plan = parse(Plan, state["plan"])
    job = Job(plan, settings, recipe.seed, recipe.shuffle, ranks, workers)
    fitted, reserved, held_out = (
        [examples.train[index] for index in side]
        for side in (plan.fitted, plan.reserved, plan.held_out)
    )
    frames = Frames(plan.spec, saved.frames)
    motions = _survey(job, frames, examples, fitted)
    try:
        run = Run(job, learner := _learner(job, frames, list(motions), state))
        run.train(Batches(job, frames, motions), frames, reserved, saved, state)
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            f"The GPU has too little memory for {settings.batch} windows a step. Give a smaller "
            "--batch or --size, and --force."
        ) from error

    scored, logits = run.logits(Frames(plan.spec, None), examples.val or held_out)
    scores = None
    if scored:
        targets = targets_of(scored, job.output)
        scores = Scores.of(logits, targets, job.output, plan.single_frame_score)
    network = Network(plan.spec)
    network.load_state_dict(learner.network.state_dict())

    def finish() -> None:
        with atomic(output) as scratch:
            save_checkpoint(network, scratch)
        saved.path.unlink(missing_ok=True)

    ranks.once(finish)
    saved.remove_frames()
    fitted, progress = [clip for clip in fitted if clip in motions], run.progress
    given = examples.unreadable + len(examples.train) + len(examples.val)
    skipped = given - len(fitted) - len(reserved) - len(scored)
    idle = [clip for clip in fitted if clip.label in plan.idle_labels]
    sides = fitted, reserved, scored, idle
    trained = Trained(network, len(progress.epochs) - 1, *sides, skipped, scores)
    epochs = [Epoch(*fields) for fields in progress.epochs]
    return trained, Tuning(epochs, progress.best_epoch, len(reserved), plan.frozen_score)


def _key(start: Start, settings: Finetune) -> str:
    """Nothing in it belongs to the machine, so a run can go on elsewhere, with other ranks."""
    examples, initial = start.examples, start.initial
    clips = [
        (clip.path.name, clip.path.is_file() and clip.path.stat().st_size, clip.span, clip.labels)
        for clip in examples.train
    ]
    options = dataclasses.replace(settings, workers=None, device="auto")
    model = (initial.spec, fingerprint(initial)) if initial else start.backbone.args
    return digest(
        clips, examples.output, examples.window, bool(examples.val), start.recipe, options, model
    )


def _survey(
    job: Job, frames: Frames, examples: Examples, fitted: Sequence[Clip]
) -> dict[Clip, Motion]:
    """Decode the clips once. Long ones also give their windows in which the action is under way."""
    ranks, families = job.ranks, [examples.cuts_of(clip) for clip in fitted]
    own = ranks.share(clips := [*fitted, *(cut for cuts in families for cut in cuts)])
    found = dict(for_each(frames.motion, own, job.workers, "Decoding" * ranks.leads))
    gathered = zip(clips, ranks.gather([found.get(clip) for clip in own]), strict=True)
    motions = {clip: motion for clip, motion in gathered if motion}
    require_classes(job.output.labels, list(motions))
    for cuts in families:
        amounts = {cut: motions[cut].amount for cut in cuts if cut in motions}
        for cut in amounts.keys() - busy_cuts(amounts):
            del motions[cut]
    return motions


def _learner(job: Job, frames: Frames, clips: Sequence[Clip], state: dict[str, Any]) -> Learner:
    learner = Learner(Network(job.plan.spec), job.ranks)
    if "learner" in state:
        learner.load_state_dict(state.pop("learner"))
        return learner
    learner.network.load_state_dict(state.pop("network"))
    rng, preprocess = job.generator("settling"), job.plan.spec.branch.preprocess
    pictures = (
        frames.uncropped(clip, [int(rng.integers(len(frames.positions(clip))))])
        for clip in (clips[i] for i in rng.integers(len(clips), size=_SETTLING_FRAMES).tolist())
    )
    sample = torch.cat([cropped(picture, preprocess, 1, rng) for picture in pictures])
    learner.settle(sample, "input" in job.plan.new_parts)
    return learner
