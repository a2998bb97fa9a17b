"""Give each of a model's outputs its class names, from the user's lists."""

from collections.abc import Sequence
from pathlib import Path

from edgevid.bundle import Output
from edgevid.datasets.names import HEADER, Names, read_names
from edgevid.errors import DataError


def read_labels(paths: Sequence[Path], outputs: Sequence[Output]) -> list[Names]:
    """One list for each output. A list finds its output by name in JSON, or else by its length."""
    lists = [(path, *named) for path in paths for named in read_names(path).items()]
    wanted = " and ".join(
        f"{len(output.labels)} {'classes' if len(outputs) == 1 else output.name + 's'}"
        for output in outputs
    )
    found: dict[str, Names] = {}
    for path, key, names in lists:
        free = [output for output in outputs if output.name not in found]
        if not free:
            raise DataError(f"{path} is one list of labels too many: the model has {wanted}.")
        free = [output for output in free if key in (output.name, f"{output.name}s")] or free
        for output in free:
            headed = len(names) == len(output.labels) + 1 and HEADER.fullmatch(names[0])
            if headed or len(names) == len(output.labels):
                found[output.name] = names[bool(headed) :]
                break
        else:
            raise DataError(
                f"{path} has {len(names)} labels, from {names[0][:60]!r} to {names[-1][:60]!r}, "
                f"and the model has {wanted}. Give the list that it was trained with."
            )
    if len(found) < len(outputs):
        raise DataError(f"The model has {wanted}. Give --labels once for each list.")
    return [found[output.name] for output in outputs]
