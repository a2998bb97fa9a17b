"""Turn a checkpoint, or your own torch modules, into a bundle. Needs the `train` extra."""

from edgevid.bundle import Preprocess
from edgevid.errors import require_extra
from edgevid.onnxruntime_guard import import_onnxruntime

require_extra("Exporting")
import_onnxruntime()  # before the modules below import it directly

from edgevid.export.module import create_head, export_module  # noqa: E402
from edgevid.export.source import export  # noqa: E402
from edgevid.importers.checkpoint import import_checkpoint  # noqa: E402

__all__ = ["Preprocess", "create_head", "export", "export_module", "import_checkpoint"]
