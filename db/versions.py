"""What the results of each recipe of a user's task depend on. It outlasts the jobs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from sqlalchemy import Connection, delete, literal, select

from .schema import observations, versions
from .sql import among, upsert

ALL_ROWS, THE_TASK = "", "task"
"""Owners of an observation. Any other is the digest of the cell that names the file."""
WRITTEN, MADE_FOLDER = "written", "made folder"
"""In place of a digest, for what the task itself owns."""
_PAGE = 20_000


class VersionKey(NamedTuple):
    target: str
    recipe: str


class RecipeFacts(NamedTuple):
    key: VersionKey
    facts: dict[str, str]
    """The digests of all that can be told before the task runs."""
    libraries: dict[str, str]


class Observation(NamedTuple):
    """A file or a variable, as the task has first read it."""

    name: str
    owner: str
    digest: str
    signature: str = ""


_FIELDS = observations.c["name", "owner", "digest", "signature"]


def of_target(db: Connection, target: str) -> list[RecipeFacts]:
    rows = db.execute(select(versions).filter_by(target=target))
    return [RecipeFacts(VersionKey(target, row.recipe), row.facts, row.libraries) for row in rows]


def put(db: Connection, version: RecipeFacts) -> None:
    """The libraries stay those that it began with."""
    row = upsert(db, versions).values(**version.key._asdict(), libraries=version.libraries)
    change = {"facts": version.facts}
    db.execute(
        row.values(change).on_conflict_do_update(index_elements=VersionKey._fields, set_=change)
    )


def of_all_rows(db: Connection, key: VersionKey) -> list[Observation]:
    query = select(*_FIELDS).filter_by(**key._asdict(), owner=ALL_ROWS)
    return list(map(Observation._make, db.execute(query)))


def all_observed(db: Connection, key: VersionKey) -> list[Observation]:
    return list(map(Observation._make, db.execute(select(*_FIELDS).filter_by(**key._asdict()))))


def of_single_rows(db: Connection, key: VersionKey, after: str) -> list[Observation]:
    """The next page, which has all the observations of each of its names."""
    own = select(*_FIELDS).filter_by(**key._asdict()).where(observations.c.name > after)
    own = own.where(observations.c.owner.not_in([ALL_ROWS, THE_TASK]))
    last = db.execute(own.order_by(observations.c.name).offset(_PAGE).limit(1)).first()
    page = own.where(observations.c.name <= last.name) if last else own
    return list(map(Observation._make, db.execute(page.order_by(observations.c.name))))


def written_among(db: Connection, key: VersionKey, names: Collection[str]) -> set[str]:
    return {name for name, owner in _digests(db, key, names) if owner == THE_TASK}


def replace(db: Connection, key: VersionKey, digests: Mapping[str, str]) -> None:
    """Set the digests of some things that all rows read."""
    old = delete(observations).filter_by(**key._asdict(), owner=ALL_ROWS)
    db.execute(old.where(among(db, observations.c.name, digests)))
    _add(db, key, [Observation(name, ALL_ROWS, digest) for name, digest in digests.items()])


def take_over(db: Connection, key: VersionKey, lender: str) -> None:
    """The observations that another target has for the same recipe."""
    theirs = select(literal(key.target), observations.c.recipe, *_FIELDS)
    theirs = theirs.where(observations.c.target == lender, observations.c.recipe == key.recipe)
    copy = upsert(db, observations).from_select(list(observations.c), theirs)
    db.execute(copy.on_conflict_do_nothing())


def observe(db: Connection, key: VersionKey, seen: Sequence[Observation]) -> list[Observation]:
    """Add what is new. Gives those that contradict what has been observed before."""
    written = [each for each in seen if each.owner == THE_TASK]
    reads = delete(observations).filter_by(**key._asdict()).where(observations.c.owner != THE_TASK)
    db.execute(reads.where(among(db, observations.c.name, [each.name for each in written])))
    _add(db, key, written)
    around = {folder for each in seen for folder in _folders_of(each.name)}
    known = _digests(db, key, around | {each.name for each in seen})
    read = [
        each
        for each in seen
        if (each.name, THE_TASK) not in known
        if MADE_FOLDER not in (known.get((folder, THE_TASK)) for folder in _folders_of(each.name))
    ]
    _add(db, key, [each for each in read if each.digest])
    known = _digests(db, key, {each.name for each in read})
    return [each for each in read if known.get((each.name, each.owner)) != each.digest]


def _folders_of(name: str) -> Iterator[str]:
    return map(str, PurePosixPath(name).parents)


def _digests(db: Connection, key: VersionKey, names: Collection[str]) -> dict[tuple[str, str], str]:
    query = select(*_FIELDS).filter_by(**key._asdict()).where(among(db, observations.c.name, names))
    return {(row.name, row.owner): row.digest for row in db.execute(query)}


def _add(db: Connection, key: VersionKey, new: Sequence[Observation]) -> None:
    """In order, so that two workers cannot wait for each other."""
    if rows := [key._asdict() | each._asdict() for each in sorted(new)]:
        db.execute(upsert(db, observations).on_conflict_do_nothing(), rows)
