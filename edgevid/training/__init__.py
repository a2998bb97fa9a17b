"""Train a model on a folder of clips. Needs the `train` extra."""

from edgevid.errors import require_extra

require_extra("Training")

from edgevid.training.finetune.settings import Finetune  # noqa: E402
from edgevid.training.pipeline import Report, train  # noqa: E402

__all__ = ["Finetune", "Report", "train"]
