"""What the ledger has of the output at a path."""

from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from ..db import artifacts, packs, scans, shards
from ..db.rows import TableRow
from ..storage.paths import PLACEHOLDER


class KnownOutput(NamedTuple):
    root_id: int
    location: str
    """The folder that holds its files."""
    tables: list[TableRow]
    has_files: bool
    """False for a single table, which does not own its folder."""

    def job_ids(self, db: Connection) -> set[int]:
        if self.has_files:
            return scans.jobs_in_root(db, self.root_id)
        return scans.jobs_on_table(db, self.tables[0].id)

    def recipes(self, db: Connection) -> set[str]:
        in_packs = {
            pack.recipe for pack in packs.of_tables(db, [table.id for table in self.tables])
        }
        return in_packs | (artifacts.recipes_in(db, self.location) if self.has_files else set())


def output_at(db: Connection, output: Path) -> KnownOutput | None:
    root_ids = scans.root_ids(db)
    folder = str(output.parent if PLACEHOLDER.search(output.name) else output)
    if root_id := root_ids.get(folder):
        return KnownOutput(root_id, folder, list(shards.tables_in(db, root_id).values()), True)
    root_id = root_ids.get(str(output.parent), 0)
    table = shards.tables_in(db, root_id).get(output.name)
    return KnownOutput(root_id, str(output.parent), [table], False) if table else None
