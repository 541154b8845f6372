"""The ids of the pieces that a row is split into."""

from collections.abc import Callable, Collection, Iterable

from .. import InputError

SOURCE_ID = "source_id"
"""The column with the id that a piece came from. A row that has such a column keeps it."""


def piece_id(parent: object, number: int) -> str:
    return f"{parent}#{number}"


def parent_of(id_: str) -> str | None:
    """The id of the row that could have a piece with this id."""
    parent, sign, number = id_.rpartition("#")
    return parent if sign and number.isdecimal() else None


def refuse_taken_ids(
    keys: Callable[[], Iterable[str]], counts: Iterable[int], taken: Collection[str]
) -> None:
    """`counts` are the numbers of pieces. The ids of the `keys` count as `taken` too."""
    if not (suspects := {key for key in keys() if "#" in key}.union(taken)):
        return
    for key, count in zip(keys(), counts, strict=True):
        if clash := suspects.intersection(piece_id(key, number) for number in range(count)):
            raise InputError(
                f'a piece of "{key}" would get the id "{min(clash)}", which another row of the '
                "input has. Give one of the two rows another id"
            )
