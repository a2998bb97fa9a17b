"""Small exported models that all the pytest workers of one run share.

`python -m tests.model_cache DIRECTORY` exports them all, for an environment that has no torch.
"""

import sys
from pathlib import Path

from filelock import FileLock

from tests import support


def get_model_files(cache_directory, head):
    """Return the checkpoint and the fp32 bundle of a small random model, exporting it if absent."""
    stem = cache_directory / head
    files = support.Files(stem.with_suffix(".pt"), stem.with_suffix(".edgevid"))
    with FileLock(stem.with_suffix(".lock")):
        if not files.bundle.exists():
            support.save_and_export(support.small_network(head), stem)
    return files


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for head in support.HEADS:
        (output_directory / head).with_suffix(".edgevid").unlink(missing_ok=True)
        get_model_files(output_directory, head)
