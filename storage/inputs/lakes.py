"""Folders of Delta, Iceberg and Hudi tables, whose files also hold rows that were deleted."""

from collections.abc import Iterable
from pathlib import Path

from ...common.errors import InputError


def refuse_lake_tables(folders: Iterable[Path]) -> None:
    for folder in folders:
        if found := _format_and_reader(folder):
            raise InputError(
                f"{folder} is a table of {found[0]}, whose files also hold deleted and replaced "
                f"rows. Read it with {found[1]}, and save that as Parquet or pass it to api.run."
            )


def _format_and_reader(folder: Path) -> tuple[str, str] | None:
    if (folder / "_delta_log").is_dir():
        return "Delta Lake", "deltalake's DeltaTable(path).to_pyarrow_table()"
    if (folder / ".hoodie").is_dir():
        return "Hudi", "the hudi package or Spark"
    if (about := folder / "metadata").is_dir() and any(about.glob("*.metadata.json*")):
        return "Iceberg", "pyiceberg's table.scan().to_arrow()"
    return None
