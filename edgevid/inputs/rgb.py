"""The sampled frame itself."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from edgevid.files import PathLike
from edgevid.inputs.base import BranchInput, FrameHistory, InputModality, T
from edgevid.video.clip import Excerpt, Sample, sample_clip
from edgevid.video.picture import Picture
from edgevid.video.sampling import Times


class _EmptyHistory:
    def append(self, get_image: Callable[[], Picture], time: float, restarts: bool) -> None:
        pass

    def get_input(self, image: Picture) -> BranchInput:
        return image


class RgbInput(InputModality):
    accepts_device_images = True

    def create_history(self) -> FrameHistory:
        return _EmptyHistory()

    def sample_clip(
        self,
        clip: PathLike | Excerpt,
        positions: Sequence[Fraction],
        transform: Callable[[Picture], T],
        threads: int | None = 1,
    ) -> Sample[T]:
        return sample_clip(clip, positions, transform, threads)

    def create_sequence_reader(
        self, get_image: Callable[[int], Picture], times: Times
    ) -> Callable[[int], Picture]:
        return get_image
