"""Tasks without a model, which leave only the engine to be measured."""

from pathlib import Path

from batchmill.tasks import Artifact, Column, Record, Source, Task, read_table


class Kilobyte(Task):
    """Write 1 KB for each caption; or, to spare the disk, nothing."""

    queue = "cpu"
    batch_size = 2048

    input: Path
    output: Path
    writes: bool = True

    def sources(self):
        return [Source(str(self.input), self.records, self.input)]

    def records(self):
        columns = [Column("caption", "--text-column"), Column("segment_id", "--id-column")]
        for row in read_table(self.input, columns):
            text, key = row.values
            yield Record(key, text, (f"{key}.bin",) if self.writes else None, len(text))

    def process(self, model, batch):
        for record in batch if self.writes else ():
            yield Artifact(record, f"{record.key}.bin", record.data.encode().ljust(1024))
