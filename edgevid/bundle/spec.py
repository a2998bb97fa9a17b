"""What a model is, apart from its weights. Checkpoints and bundles both store this.

These classes are the file format: a field may be added with a default, never changed.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from edgevid.errors import ModelError, UsageError, require_choice, require_range

MAX_FRAMES = 64
MAX_WIDTH = 1 << 16
# Labels that mean "nothing is happening", in any letter case. The last two are Jester's.
BACKGROUND_NAMES = (
    *("background", "none", "nothing", "idle", "other", "no action", "no activity", "no event"),
    *("no gesture", "doing other things"),
)
_THRESHOLD = 0.6  # by default, this share of the way from the idle score to certainty


@dataclass(frozen=True)
class Preprocess:
    """From a picture to a backbone's input: resize, crop, round, reorder, normalise."""

    size: tuple[int, int]  # height and width of the result
    mean: tuple[float, ...]  # on the 0-255 scale, in the order of `channels`
    std: tuple[float, ...]
    channels: str = "rgb"  # or "bgr"
    filter: str = "antialias"  # Pillow's BILINEAR; or "linear", OpenCV's INTER_LINEAR
    short_side: int | None = (
        None  # resize to this and crop the centre; None takes the whole picture
    )
    rounding: str = "torchvision"  # of the long side and the crop's corner; or "mmaction2"

    def __post_init__(self) -> None:
        for side in self.size:
            require_range("The input size", side, 1, 2048)
        if self.short_side is not None:
            require_range("short_side", self.short_side, max(self.size), 4096)
        require_choice("channels", self.channels, ("rgb", "bgr"))
        require_choice("filter", self.filter, ("antialias", "linear"))
        require_choice("rounding", self.rounding, ("torchvision", "mmaction2"))
        if not self.std or len(self.mean) != len(self.std) or min(self.std) <= 0:
            raise UsageError("Each channel needs a mean and a deviation above zero.")


@dataclass(frozen=True)
class BackboneSpec:
    name: str
    features: int  # values a frame
    library: str = "timm"  # who builds it
    stages: tuple[int, ...] = ()  # where features are taken; none is the pooled output
    grid: tuple[int, int] = (1, 1)  # the rows and columns that each stage is averaged over
    stripes: bool = False  # over each row of the grid and each column, in place of its cells
    options: dict[str, Any] = field(default_factory=dict)  # for the library's builder

    def __post_init__(self) -> None:
        require_range("The feature count", self.features, 1, 1 << 20)
        for count in self.grid:
            require_range("grid", count, 1, 16)

    def describe_features(self) -> str:
        if not self.stages:
            return "last stage, pooled"
        stages = "stage " if len(self.stages) == 1 else "stages "
        cells = ", {} rows and {} columns" if self.stripes else ", {}×{} grid"
        return stages + " and ".join(map(str, self.stages)) + cells.format(*self.grid)


@dataclass(frozen=True)
class HeadSpec:
    kind: str
    width: int  # of a frame's embedding
    hidden: int = 0  # of a relation, of ReT's feed-forward layer, or of the LSTM
    layers: int = 1
    heads: int = 1  # of attention
    positions: str = "sinusoidal"  # or "learned"
    centred: int = 0  # leading channels of the embedding that lose the window's mean
    direct: int = 0  # of a TRN: trailing channels whose mean and change go straight to the logits

    def __post_init__(self) -> None:
        require_range("width", self.width, 1, MAX_WIDTH)
        require_range("hidden", self.hidden, 0, MAX_WIDTH)
        require_range("layers", self.layers, 1, 32)
        require_range("The number of attention heads", self.heads, 1, self.width)
        require_range("centred", self.centred, 0, self.width)
        require_range("direct", self.direct, 0, self.width - 1)
        require_choice("positions", self.positions, ("sinusoidal", "learned"))
        if self.width % self.heads:
            raise UsageError(
                f"A width of {self.width} does not divide among {self.heads} attention heads."
            )


@dataclass(frozen=True)
class Branch:
    preprocess: Preprocess
    backbone: BackboneSpec
    head: HeadSpec
    input: str = "rgb"  # a key of `inputs.INPUT_MODALITIES`
    flow_fps: float = 25.0  # of a "flow" input: a step of its stack lasts 1 / flow_fps seconds

    def __post_init__(self) -> None:
        require_range("flow_fps", self.flow_fps, 1, 240)


@dataclass(frozen=True)
class Output:
    name: str
    labels: tuple[str, ...]
    activation: str = "softmax"
    gated: bool = False  # its softmax was fitted beside a logit of 0, which means "nothing"
    background: tuple[str, ...] = ()  # labels that make no events, beside BACKGROUND_NAMES
    thresholds: dict[str, float] = field(default_factory=dict)  # where not the default
    smoothing: float = 0.08  # the time constant of an event's score, in windows
    min_length: float = 0.15  # how long it must stay up to be confirmed, in windows
    # Labels that make events although their names mark them as background.
    event_labels: tuple[str, ...] = field(default=(), metadata={"format_version": 2})

    def __post_init__(self) -> None:
        require_choice("activation", self.activation, ("softmax", "sigmoid"))
        if not self.labels:
            raise UsageError(f"The output {self.name!r} has no labels.")
        for label in (*self.background, *self.thresholds, *self.event_labels):
            require_choice(f"A label of the output {self.name!r}", label, self.labels)
        for label, threshold in self.thresholds.items():
            require_range(f"The threshold of {label!r}", threshold, 0.001, 1)
        require_range("smoothing", self.smoothing, 0, 1000)
        require_range("min_length", self.min_length, 0, 1000)

    @cached_property
    def background_labels(self) -> tuple[str, ...]:
        """With `no_X` beside an action `X`. Where `X` is background, `no_X` is the action."""
        quiet = {x for x in self.labels if x in self.background or is_background_name(x)}
        joined = {x: _plain(x).replace(" ", "") for x in self.labels}
        # Not single letters, or a sign language's D would silence its "nod".
        actions = [name for x, name in joined.items() if x not in quiet and len(name) > 1]
        negatives = {no + name for name in actions for no in ("no", "not", "non")}
        return tuple(x for x in self.labels if x in quiet or joined[x] in negatives)

    @property
    def idle_score(self) -> float:
        """An action's score when nothing happens: with no way to say so, all score the same."""
        flat = self.activation == "softmax" and not self.gated and not self.background_labels
        return 1 / len(self.labels) if flat else 0.0

    def event_thresholds(self) -> dict[str, float]:
        """The smoothed score that starts an event, for each label that makes events."""
        if (idle := self.idle_score) == 1:
            return {}
        default = round(idle + _THRESHOLD * (1 - idle), 3)
        silent = set(self.background_labels).difference(self.event_labels).union(self.background)
        return {x: self.thresholds.get(x, default) for x in self.labels if x not in silent}

    def with_thresholds(self, thresholds: Mapping[str, float]) -> "Output":
        """Apply those of `thresholds` whose keys are among this output's labels."""
        own = {x: thresholds[x] for x in self.labels if x in thresholds}
        overridden = (own.keys() - set(self.background)).union(self.event_labels)
        event_labels = tuple(x for x in self.background_labels if x in overridden)
        return replace(self, thresholds=self.thresholds | own, event_labels=event_labels)


def is_background_name(label: str) -> bool:
    return _plain(label) in BACKGROUND_NAMES


def _plain(label: str) -> str:
    return " ".join(label.casefold().replace("_", " ").replace("-", " ").split())


@dataclass(frozen=True)
class ModelSpec:
    branches: tuple[Branch, ...]
    outputs: tuple[Output, ...]  # a head's logits are these outputs', one after another
    frames: int
    window: float  # seconds

    def __post_init__(self) -> None:
        require_range("frames", self.frames, 1, MAX_FRAMES)
        require_range("window", self.window, 0.01, 3600)
        if not self.branches or not self.outputs:
            raise UsageError("A model needs a branch and an output.")

    @property
    def classes(self) -> int:
        return sum(len(output.labels) for output in self.outputs)

    @property
    def branch(self) -> Branch:
        if len(self.branches) > 1:
            raise ModelError(
                "This works on a model of one stream, and this one has two. "
                "Use the bundle of either checkpoint alone."
            )
        return self.branches[0]

    def with_background(self, names: Iterable[str]) -> "ModelSpec":
        """The same model, in which these labels too make no events."""
        named = {label for name in names for label in self.labels_called(name)}
        outputs = (
            replace(o, background=tuple(x for x in o.labels if x in named or x in o.background))
            for o in self.outputs
        )
        return replace(self, outputs=tuple(outputs))

    def with_thresholds(self, thresholds: Mapping[str, float]) -> "ModelSpec":
        """The same model, with these labels' thresholds changed in each output that has them.

        A label that is background by its name alone, such as "idle", then makes events. A label
        that was given to `with_background` raises UsageError.
        """
        named = {x: float(v) for name, v in thresholds.items() for x in self.labels_called(name)}
        outputs = tuple(output.with_thresholds(named) for output in self.outputs)
        if silent := named.keys() - {x for o in outputs for x in o.event_thresholds()}:
            raise UsageError(f"{min(silent)!r} makes no events, so it takes no threshold.")
        return replace(self, outputs=outputs)

    def labels_called(self, name: str) -> list[str]:
        """The labels that a user may mean by `name`, whatever its letter case."""
        labels = [label for output in self.outputs for label in output.labels]
        if found := [name] if name in labels else [x for x in labels if _plain(x) == _plain(name)]:
            return found
        if len(labels) > 10:
            labels = difflib.get_close_matches(name, labels, len(labels), cutoff=0)
        shown = ", ".join(labels[:10]) + (", …" if len(labels) > 10 else "")
        raise UsageError(f"{name!r} is not one of the model's labels ({shown}).")
