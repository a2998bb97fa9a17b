"""Put Jester's and Something-Something's class lists in the order that a family trained on.

TRN-pytorch's preparation script sorts the names, and mmaction2 keeps the dataset's own order.
Either list fits the other's model, and would give nearly every class a wrong name.
"""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from edgevid.errors import UsageError
from edgevid.importers.result import MMACTION, TRN, ImportedModel

log = logging.getLogger(__name__)


class KnownDataset(NamedTuple):
    name: str
    marks: dict[int, str]  # a few of its names, by where they stand once all are sorted
    ranks: bytes  # of the names in its own list: where each stands once they are sorted
    window_s: float  # its clips' usual length


JESTER = KnownDataset(
    "Jester",
    {0: "doing other things", 9: "shaking hand", 16: "swiping left", 20: "thumb up"},
    bytes.fromhex("10110f1205030b0c0a0d0604080715161719181a1413090e010200"),
    3.0,
)
# The order is V1's. V2 has the same names, sorted.
SOMETHING = KnownDataset(
    "Something-Something",
    {
        5: "closing something",
        16: "holding something",
        46: "opening something",
        170: "twisting something",
    },
    bytes.fromhex(
        "10a4a690a72e002f620e290520a564a844802d31ac70814a936b2c7c65975d869a981d927d6a9628955e1378"
        "512a49ab87673b2b57999d69546d537f068f721f9421561b01682512631443790f24a048821c521115374277"
        "09081e7a9b7e0c910a3016aa8c667623320b398b38ad224575597b41049e9c4b0317a202074c6c6e8d478e85"
        "5f741a3fa155613d5a274f7384505871193e269f184d465b0d40a383358a5c3c4ea93489366f603a8833"
    ),
    4.0,
)


def recognise(names: Sequence[str]) -> KnownDataset | None:
    ordered = sorted(map(_spelling, names))
    for known in (JESTER, SOMETHING):
        if (
            len(names) == len(known.ranks)
            and known.marks.items() <= dict(enumerate(ordered)).items()
        ):
            return known
    return None


def family_order(names: Sequence[str], found: ImportedModel) -> tuple[str, ...]:
    """`names` as the model numbers them. A list that is neither dataset's is left as it is."""
    given = tuple(names)
    ordered = tuple(sorted(names, key=_spelling))
    if (known := recognise(names)) is None:
        for near in (JESTER, SOMETHING):
            if len(names) == len(near.ranks) and {*near.marks.values()} & {*map(_spelling, names)}:
                raise UsageError(
                    f"The labels look like {near.name}'s with some names changed, so their order "
                    "in the model cannot be told. Give the dataset's own list, or list them as "
                    "the model numbers them and add --keep-label-order."
                )
        if found.family == TRN and given != tuple(sorted(names)):
            log.info(
                "The labels were taken in the file's order. If TRN-pytorch's script prepared the "
                "data, it sorted them: give the category.txt that it wrote."
            )
        return given
    own = tuple(ordered[rank] for rank in known.ranks)
    wanted, why = own, f"{MMACTION} keeps the dataset's own order"
    if found.family != MMACTION:
        wanted, why = ordered, f"{found.family} sorts them"
    elif given not in (own, ordered):
        wanted, why = given, f"{MMACTION} keeps the order of the list that prepared the data"
    elif known is SOMETHING:
        stated = re.search(r"(?:sth|something|\bss)[-_]?v([12])", found.dataset, re.IGNORECASE)
        version = stated[1] if stated else "1" if given == own else "2"
        wanted = own if version == "1" else ordered
        why += f", here that of V{version}"
    if wanted == given:
        log.info("These are %s's labels, already in order: %s.", known.name, why)
    else:
        log.info(
            "These are %s's labels, and %s: class 0 is %r, not %r. If the model was trained on "
            "the file's order, add --keep-label-order.",
            *(known.name, why, wanted[0], given[0]),
        )
    return wanted


def _spelling(name: str) -> str:
    """Annotations write "Holding [something]", and folders have other cases and underscores."""
    return re.sub(r"[][]", "", name).replace("_", " ").casefold()
