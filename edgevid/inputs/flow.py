"""A stack of optical flow that ends at the sampled frame.

A stream keeps small grayscale copies of its recent frames. The flow between them is computed only
when the model runs.
"""

from collections import deque
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial

import numpy as np

from edgevid.bundle import Branch, Preprocess
from edgevid.files import PathLike
from edgevid.inputs.base import BranchInput, FrameHistory, InputModality, T
from edgevid.inputs.flow_images import sample_flow
from edgevid.inputs.flow_stack import GrayFrame, flow_stack, frame_pairs, require_opencv
from edgevid.kernels.preprocess import Preprocessor, get_uncropped_size
from edgevid.video.clip import Excerpt, Sample, sample_frames, sample_indices
from edgevid.video.picture import Picture, Pixels
from edgevid.video.sampling import Times

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_MIN_GRAY_SIDE = 128  # pixels; flow finds little in a smaller image


class FlowInput(InputModality):
    needs_every_frame = True

    def __init__(self, branch: Branch) -> None:
        super().__init__(branch)
        self.step_count = len(branch.preprocess.mean) // 2
        self.fps = branch.flow_fps

    def create_history(self) -> FrameHistory:
        return _FlowHistory(self)

    def sample_clip(
        self,
        clip: PathLike | Excerpt,
        positions: Sequence[Fraction],
        transform: Callable[[Picture], T],
        threads: int | None = 1,
    ) -> Sample[T]:
        excerpt = Excerpt.of(clip)
        frame_times: Times = []

        def list_frame_indices(times: Times) -> list[int]:
            nonlocal frame_times
            frame_times = times  # the last call has the decoded times
            sampled = excerpt.frames_at(times, positions)
            pairs = (p for i in sampled for p in frame_pairs(times, i, self.step_count, self.fps))
            return sorted({index for pair in pairs for index in pair})

        decoded = sample_frames(clip, list_frame_indices, self.convert_to_gray, threads)
        gray_frames = {
            index: GrayFrame(frame_times[index], pixels)
            for index, pixels in zip(list_frame_indices(frame_times), decoded.items, strict=True)
        }
        return sample_indices(
            excerpt.frames_at(frame_times, positions),
            lambda index: transform(self.plan_stack(frame_times, index, gray_frames.__getitem__)()),
            decoded.seconds,
        )

    def sample_clip_or_stored_input(
        self,
        clip: PathLike | Excerpt,
        positions: Sequence[Fraction],
        transform: Callable[[Picture], T],
        threads: int | None = 1,
    ) -> Sample[T]:
        if (stored := sample_flow(clip, positions, self.step_count)) is None:
            return self.sample_clip(clip, positions, transform, threads)
        return Sample(list(map(transform, stored.items)), stored.order, stored.seconds)

    def create_sequence_reader(
        self, get_image: Callable[[int], Picture], times: Times
    ) -> Callable[[int], Picture]:
        @cache
        def get_gray_frame(index: int) -> GrayFrame:
            return GrayFrame(times[index], self.convert_to_gray(get_image(index)))

        return lambda index: self.plan_stack(times, index, get_gray_frame)()

    def get_context_offsets(self) -> list[float]:
        return (np.arange(-self.step_count, 1) / self.fps).tolist()

    def require_dependencies(self) -> None:
        require_opencv()

    def convert_to_gray(self, image: Picture) -> Pixels:
        height, width = get_uncropped_size(self.branch.preprocess, image)
        size = max(height, _MIN_GRAY_SIDE), max(width, _MIN_GRAY_SIDE)
        red, green, blue = Preprocessor(Preprocess(size, (0, 0, 0), (1, 1, 1)))(image)
        luma = _LUMA_WEIGHTS[0] * red + _LUMA_WEIGHTS[1] * green + _LUMA_WEIGHTS[2] * blue
        return (luma + 0.5).astype(np.uint8)

    def plan_stack(
        self, times: Times, last_index: int, get_gray_frame: Callable[[int], GrayFrame]
    ) -> Callable[[], Picture]:
        """Return a function that computes the stack which ends at the frame `last_index`."""
        pairs = frame_pairs(times, last_index, self.step_count, self.fps)
        frames = [(get_gray_frame(earlier), get_gray_frame(later)) for earlier, later in pairs]
        return partial(flow_stack, frames, self.fps)


class _FlowHistory:
    def __init__(self, modality: FlowInput) -> None:
        self._modality = modality
        self._frames: deque[GrayFrame] = deque()

    def append(self, get_image: Callable[[], Picture], time: float, restarts: bool) -> None:
        modality, frames = self._modality, self._frames
        frame = GrayFrame(time, modality.convert_to_gray(get_image()))
        if restarts or not frames:
            require_opencv()
            frames.clear()
        elif frames[-1].time >= time:  # pushed again, after a step that failed
            frames.pop()
        frames.append(frame)
        while len(frames) > 2 and frames[1].time <= time - modality.step_count / modality.fps:
            frames.popleft()

    def get_input(self, image: Picture) -> BranchInput:
        times = [frame.time for frame in self._frames]
        return self._modality.plan_stack(times, len(times) - 1, self._frames.__getitem__)
