"""Name what a checkpoint is when it cannot be imported."""

import re
from typing import Any

from edgevid.errors import ModelError
from edgevid.importers.mmaction_config import lookup
from edgevid.importers.state_dict import StateDictReader, listed

# name, then its sign in the names that the file states, then its sign in a key. The first match
# wins. With `.net` taken out of its keys, a TSM would fit a plain ResNet and answer wrongly.
_MIXERS = [
    ("a TIN", r"ResNetTIN", r"offset_net\."),
    ("a TANet", r"TANet", r"\.tam\."),
    ("a TPN", r"TPN", r"neck\.level_fusion"),
    ("a TSM", r"TSM\b|\btsm\b", r"(layer\d|features)\.\d+\.(.*\.)?net\."),
    ("a SlowFast", r"SlowFast", r"fast_path\.|pathway1_|multipathway_blocks\.1"),
    ("a SlowOnly", r"SlowOnly", None),
    ("an X3D", r"X3D", None),
    ("a CSN", r"CSN", None),
    ("an R(2+1)D", r"2Plus1d", r"\.conv_t\."),
    ("a C3D", r"\bC3D", r"conv3b\.conv\."),
    ("a C2D", r"\bC2D", None),
    ("a TimeSformer", r"TimeSformer", r"time_embed$"),
    ("a Video Swin", r"SwinTransformer3D", None),
    ("an MViT", r"MViT", None),
    ("a UniFormer", r"UniFormer", None),
    ("a VideoMAE", r"Recognizer3D VisionTransformer", None),
    ("an I3D", r"ResNet3d\b|(?i:i3d)\b", r"(?i)conv3d_1a_7x7"),
]


def refuse_mixers(weights: StateDictReader, config: dict[str, Any]) -> None:
    """Raise if the backbone looks at several frames at once."""
    paths = ("model.type", "model.backbone.type", "model.neck.type")
    stated = [lookup(config, path) for path in paths]
    stated += [weights.fields.get(name) for name in ("model_type", "arch")]
    names = " ".join(name for name in stated if isinstance(name, str))
    for name, in_names, in_keys in _MIXERS:
        if re.search(in_names, names) or (
            in_keys and any(re.search(in_keys, key) for key in weights.tensors)
        ):
            raise _mixes(weights, f"{name} model")
    if "Recognizer3D" in names or any(tensor.ndim == 5 for tensor in weights.tensors.values()):
        raise _mixes(weights, "a 3D network, like I3D, SlowOnly or X3D")


def _mixes(weights: StateDictReader, what: str) -> ModelError:
    return ModelError(
        f"{weights.path} is {what}. It mixes frames inside its backbone, so it cannot stream from "
        "features that are computed once a frame and cached, as edgevid does. Use a TRN or TSN "
        "checkpoint, or make a model with: edgevid train"
    )


def refuse_input(weights: StateDictReader, channels: int) -> None:
    """Raise unless the first layer takes RGB, or pairs of flow."""
    if channels == 3 or channels % 2 == 0:
        return
    what = "differences of RGB frames (RGBDiff)" if channels % 3 == 0 else f"{channels} channel(s)"
    raise ModelError(
        f"{weights.path} takes {what}, and edgevid gives a model RGB frames or optical flow. Use "
        "the RGB checkpoint of this model."
    )


def unrecognised(weights: StateDictReader) -> ModelError:
    keys = listed([*weights.tensors], 3)
    if any(tensor.ndim == 4 for tensor in weights.tensors.values()):
        return ModelError(
            f"{weights.path} looks like an image classifier or a bare backbone: its weights "
            f"({keys}) include no head over time from TRN-pytorch, mmaction2 or EPIC-KITCHENS. "
            "Train one on it (edgevid train DATA --backbone NAME --weights FILE), or give it your "
            "own with edgevid.export.export_module."
        )
    return ModelError(
        f"{weights.path} is not a checkpoint of edgevid, TRN-pytorch, mmaction2 or EPIC-KITCHENS: "
        f"its weights are {keys}. Export a model of your own with edgevid.export.export_module."
    )
