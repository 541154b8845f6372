"""A user's tasks, written against the first release. They must never need an edit."""

import os
import signal
from pathlib import Path

from batchmill.tasks import Artifact, Note, Part, Record, Source, Task, read_lines


class Upper(Task):
    """Upper-case each line into a file."""

    queue = "cpu"

    input: Path
    output: Path
    helpers: str = "a name that was free"

    def records(self):
        for number, text in enumerate(read_lines(self.input)):
            yield Record(str(number), text, [f"{number}.txt"])

    def load(self):
        return str.upper

    def prepare(self, model, batch):
        return [(record, record.data.strip()) for record in batch]

    def process(self, model, batch):
        for record, text in batch:
            if text == os.environ.get("DIE_AT"):
                os.kill(os.getpid(), signal.SIGKILL)
            with open("computed.log", "a") as log:
                print(self.output.name, record.key, file=log)
            yield self.outcome(record, lambda text=text: model(text).encode())
            yield Note(record, "lines upper-cased")

    def outcome(self, record, content):
        return Artifact(record, f"{record.key}.txt", content)


class UpperLines(Upper):
    """Upper-case a file line for line."""

    def sources(self):
        return [Source("lines", self.records, self.input, self.output.parent, self.output.name)]

    def records(self):
        for number, text in enumerate(read_lines(self.input)):
            yield Record(str(number), text)

    def outcome(self, record, content):
        return Part(record, content)

    def gather(self, path, members):
        return (member.part + b"\n" for member in members)
