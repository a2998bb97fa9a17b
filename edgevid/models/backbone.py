"""Any timm network as a per-frame feature extractor."""

import copy
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError
from torch import Tensor, nn

from edgevid.bundle import BackboneSpec, Preprocess
from edgevid.errors import ModelError, require_range
from edgevid.models.safe_load import read_torch_file

# Where training scripts put the state dict, in timm's order of preference.
_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")


class Tap(NamedTuple):
    """Where features are taken: stages averaged over a grid, or the network's pooled output."""

    stages: tuple[int, ...] = ()
    grid: tuple[int, int] = (1, 1)  # rows, columns
    stripes: bool = False  # whole rows and whole columns of the grid, in place of its cells

    @property
    def cells(self) -> int:
        return sum(self.grid) if self.stripes else math.prod(self.grid)

    def pool(self, x: Tensor) -> Tensor:
        """[batch, C, H, W] → [batch, C * cells]"""
        grids = [(self.grid[0], 1), (1, self.grid[1])] if self.stripes else [self.grid]
        return torch.cat([grid_pool(x, grid) for grid in grids], 2).flatten(1)


POOLED = Tap()


def grid_pool(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """[batch, C, H, W] → [batch, C, cells]. Cells overlap if they do not divide the map."""
    axes = [(int(side), count) for side, count in zip(x.shape[2:], grid, strict=True)]
    strides = [side // count for side, count in axes]
    cells = [side - side // count * (count - 1) for side, count in axes]
    return nn.functional.avg_pool2d(x, cells, strides).flatten(2)


class TimmBackbone(nn.Module):
    """[batch, C, H, W] → [batch, features]. Layers past the tap are kept but never run."""

    def __init__(self, net: Any, tap: Tap = POOLED, side: int | None = None) -> None:
        """`side` is that of a square picture, in place of the network's own size."""
        super().__init__()
        if side and hasattr(net, "set_input_size"):  # a transformer, whose positions are resampled
            net = copy.deepcopy(net)
            net.set_input_size(img_size=(side, side))
        self.net = net
        self.tap = tap
        self.side = side

    @staticmethod
    def from_spec(spec: BackboneSpec) -> "TimmBackbone":
        """With random weights."""
        tap = Tap(spec.stages, spec.grid, spec.stripes)
        if (side := spec.options.get("side")) is not None:
            require_range("The backbone's input size", side, 1, 2048)
        return TimmBackbone(create_timm(spec.name), tap, side)

    def spec(self, name: str, features: int) -> BackboneSpec:
        options = {"side": self.side} if self.side else {}
        return BackboneSpec(name, features, "timm", *self.tap, options)

    @torch.no_grad()
    def resized(self, side: int) -> "TimmBackbone | None":
        """The same weights for another size of picture, or None if the network cannot take it."""
        if self.preprocess().size == (side, side):
            return self
        try:
            other = TimmBackbone(self.net, self.tap, side)
            other(torch.zeros(1, 3, side, side))
        except (AssertionError, RuntimeError, TypeError, ValueError):
            return None
        return other

    def forward(self, frames: Tensor) -> Tensor:
        return self.taps(frames, [self.tap])[0]

    def taps(self, frames: Tensor, taps: Sequence[Tap]) -> list[Tensor]:
        """The features at each tap, from one pass."""
        stages = sorted({stage for tap in taps for stage in tap.stages})
        if not stages:
            return [self.net(frames)]
        if POOLED in taps:
            last, maps = self.net.forward_intermediates(frames, indices=stages)
        else:
            maps = self.net.forward_intermediates(
                frames, indices=stages, stop_early=True, intermediates_only=True
            )
        return [
            torch.cat([tap.pool(maps[stages.index(stage)]) for stage in tap.stages], 1)
            if tap.stages
            else self.net.forward_head(last)
            for tap in taps
        ]

    def preprocess(self) -> Preprocess:
        """The whole picture, with the mean and deviation that the network was trained with."""
        config = timm.data.resolve_model_data_config(self.net)
        mean, std = (tuple(255.0 * value for value in config[key]) for key in ("mean", "std"))
        size = (self.side, self.side) if self.side else tuple(config["input_size"][1:])
        return Preprocess(size, mean, std)

    @torch.no_grad()
    def inner_stages(self) -> list[int]:
        """The stages at about a half and three quarters of the work, where timm exposes them."""
        if not hasattr(self.net, "forward_intermediates"):
            return []
        frames = torch.linspace(-1, 1, math.prod(shape := (1, 3, *self.preprocess().size))).view(
            shape
        )
        last, maps = self.net.forward_intermediates(frames)
        count = len(maps)
        if count < 3 or not self._same_output(last, frames):
            return []
        isotropic = maps[0].shape == maps[-1].shape
        stages = [count // 2 - 1, count * 3 // 4 - 1] if isotropic else [count - 3, count - 2]
        return sorted({stage for stage in stages if min(maps[stage].shape[2:]) >= 4})

    @torch.no_grad()
    def stripes(self, stage: int) -> tuple[int, int]:
        """The rows and columns of the stage's map, merged evenly until each is at most 16."""
        frames = torch.zeros(1, 3, *self.preprocess().size)
        (found,) = self.net.forward_intermediates(
            frames, indices=[stage], stop_early=True, intermediates_only=True
        )
        rows, columns = (side // math.ceil(side / 16) for side in found.shape[2:])
        return rows, columns

    def _same_output(self, last: Tensor, frames: Tensor) -> bool:
        """`taps` relies on this, and a few of timm's networks skip a final layer there."""
        try:
            return torch.allclose(self.net.forward_head(last), self.net(frames), atol=1e-4)
        except RuntimeError:
            return False


def create_timm(name: str, pretrained: bool = False, weights: Path | None = None) -> Any:
    """Build a network from timm's own registry, without its classifier."""
    if ":" in name or not timm.is_model(name):
        close = timm.list_models(f"{name[:6]}*")[:5] if name.isidentifier() else []
        hint = f" Similar names: {', '.join(close)}." if close else ""
        raise ModelError(f"timm has no backbone named {name!r}. Try resnet18.{hint}")
    if not pretrained:
        return timm.create_model(name, num_classes=0).eval()
    if weights is None:
        weights = _download(name)
        return _create_with_weights(name, weights, _read_weight_source(weights))
    if not weights.is_file():
        raise ModelError(f"There is no file {weights}. Give a file of weights, or 'random'.")
    # timm leaves what a file lacks at random, and that differs between two builds.
    weight_source = _read_weight_source(weights)
    net, again = (_create_with_weights(name, weights, weight_source) for _ in range(2))
    pairs = zip(net.named_parameters(), again.parameters(), strict=True)
    if lacking := [key for (key, one), other in pairs if not torch.equal(one, other)]:
        raise ModelError(
            f"{weights} lacks {len(lacking)} of the weights of {name}, such as {lacking[0]}. Give "
            "that backbone's state dict; or, to start from a video model's checkpoint, --init."
        )
    return net


def _read_weight_source(weights: Path) -> dict[str, Any]:
    """Return the fields of timm's pretrained configuration that supply the weights in a file."""
    if weights.suffix in (".npz", ".safetensors"):  # timm reads these, and neither is a pickle
        return {"file": str(weights), "custom_load": weights.suffix == ".npz"}
    content = read_torch_file(weights)
    fields = content if isinstance(content, dict) else {}
    for candidate in (*map(fields.get, _STATE_DICT_KEYS), fields):
        items = candidate.items() if isinstance(candidate, dict) else ()
        if state_dict := {str(key): value for key, value in items if isinstance(value, Tensor)}:
            return {"state_dict": timm.models.clean_state_dict(state_dict), "custom_load": False}
    raise ModelError(
        f"{weights} holds no state dict. Save the backbone's weights alone: "
        "torch.save(model.state_dict(), path)"
    )


def _create_with_weights(name: str, weights: Path, weight_source: dict[str, Any]) -> Any:
    try:
        net = timm.create_model(name, True, pretrained_cfg_overlay=weight_source, num_classes=0)
    except Exception as error:
        raise ModelError(
            f"{weights} does not hold timm's weights for {name} ({type(error).__name__}: "
            f"{str(error)[:200]}). Give a .safetensors file or a state dict of that backbone."
        ) from error
    net.pretrained_cfg.pop("state_dict", None)  # a second copy of the weights
    return net.eval()


def _download(name: str) -> Path:
    """The hub's weights. Once they are cached, the network is not touched."""
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise ModelError(f"timm has no backbone named {name!r}: {error}") from error
    if not (repository := config.hf_hub_id):
        if config.url:
            raise ModelError(
                f"The weights of {name} are not on the Hugging Face Hub. Download {config.url} "
                "and pass the file with --weights."
            )
        raise ModelError(f"timm has no pretrained weights for {name}. Give some with --weights.")
    filenames = "model.safetensors", "pytorch_model.bin"  # in the order that timm tries them
    for filename in filenames:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, filename), str):
            return Path(cached)
    logging.getLogger(__name__).info("Downloading %s from the Hugging Face Hub.", repository)
    for filename in filenames:
        try:
            # One plain request first: the download itself retries for a long time.
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(repository, filename), timeout=60
            )
            return Path(huggingface_hub.hf_hub_download(repository, filename))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:
            raise ModelError(
                f"Cannot download the weights of {name} from the Hugging Face Hub "
                f"({type(error).__name__}). Check the network, or fetch {filename} from "
                f"huggingface.co/{repository} elsewhere and pass it with --weights."
            ) from error
    raise ModelError(
        f"huggingface.co/{repository} has neither {' nor '.join(filenames)}. Download the weights "
        f"of {name} and pass the file with --weights."
    )
