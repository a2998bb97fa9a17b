"""What a branch reads from video, defined once for streams, `predict` and training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import ClassVar, Protocol, TypeVar

from edgevid.bundle import Branch
from edgevid.files import PathLike
from edgevid.video.clip import Excerpt, Sample
from edgevid.video.picture import Picture
from edgevid.video.sampling import Times

T = TypeVar("T")
# A function defers costly work to the thread that runs the model, so a dropped frame costs none.
BranchInput = Picture | Callable[[], Picture]


class FrameHistory(Protocol):
    """What one stream keeps of its past frames for one branch."""

    def append(self, get_image: Callable[[], Picture], time: float, restarts: bool) -> None:
        """Receive a frame, sampled or not. With `restarts`, the earlier frames are unrelated."""

    def get_input(self, image: Picture) -> BranchInput:
        """Return the branch's input at the frame that was appended last, which is `image`."""


class InputModality(ABC):
    """Add one by subclassing this in a file of `inputs/`, and naming it in INPUT_MODALITIES."""

    needs_every_frame: ClassVar[bool] = False  # or only the sampled frames
    accepts_device_images: ClassVar[bool] = False  # whether frames may stay in GPU memory

    def __init__(self, branch: Branch) -> None:
        self.branch = branch

    @abstractmethod
    def create_history(self) -> FrameHistory: ...

    @abstractmethod
    def sample_clip(
        self,
        clip: PathLike | Excerpt,
        positions: Sequence[Fraction],
        transform: Callable[[Picture], T],
        threads: int | None = 1,
    ) -> Sample[T]:
        """Return `transform` of the input at `positions`, fractions of the clip's length."""

    @abstractmethod
    def create_sequence_reader(
        self, get_image: Callable[[int], Picture], times: Times
    ) -> Callable[[int], Picture]:
        """Return a function from an index to the input there, for frames that are in memory."""

    def sample_clip_or_stored_input(
        self,
        clip: PathLike | Excerpt,
        positions: Sequence[Fraction],
        transform: Callable[[Picture], T],
        threads: int | None = 1,
    ) -> Sample[T]:
        """As `sample_clip`, but `clip` may also hold this input as another tool computed it."""
        return self.sample_clip(clip, positions, transform, threads)

    def get_context_offsets(self) -> list[float]:
        """Return the times of the frames that one input reads, in seconds from the sampled one."""
        return [0.0]

    def require_dependencies(self) -> None:  # noqa: B027
        """Raise UsageError if computing this input needs an extra that is not installed."""
