"""batchmill run examples/sentiment.py:Sentiment --folder reviews --output labels"""

import json
from pathlib import Path

from batchmill.tasks import Artifact, Record, Task, read_text, torch_device


class Sentiment(Task):
    """Label each text file in a folder."""

    folder: Path
    output: Path
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def records(self):
        for path in sorted(self.folder.glob("*.txt")):
            yield Record.of_file(path, outputs=[f"{path.stem}.json"])

    def load(self):
        from transformers import pipeline

        return pipeline("text-classification", model=self.model, device=torch_device())

    def process(self, classify, batch):
        texts = [read_text(record.path) for record in batch]
        for record, result in zip(batch, classify(texts, batch_size=32), strict=True):
            yield Artifact(record, f"{record.path.stem}.json", json.dumps(result))
