"""Input modalities: what each branch of a model reads from video."""

from edgevid.bundle import Branch, ModelSpec
from edgevid.errors import ModelError
from edgevid.inputs.base import BranchInput, FrameHistory, InputModality
from edgevid.inputs.flow import FlowInput
from edgevid.inputs.rgb import RgbInput

__all__ = [
    "INPUT_MODALITIES",
    "BranchInput",
    "FrameHistory",
    "InputModality",
    "create_modalities",
    "create_modality",
]

# By the name that `Branch.input` stores.
INPUT_MODALITIES: dict[str, type[InputModality]] = {"rgb": RgbInput, "flow": FlowInput}


def create_modality(branch: Branch) -> InputModality:
    if branch.input not in INPUT_MODALITIES:
        raise ModelError(
            f"This model's input is {branch.input!r}, and this edgevid has only "
            f"{', '.join(INPUT_MODALITIES)}. Upgrade edgevid."
        )
    return INPUT_MODALITIES[branch.input](branch)


def create_modalities(spec: ModelSpec) -> list[InputModality]:
    return [create_modality(branch) for branch in spec.branches]
