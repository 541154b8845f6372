"""batchmill run examples/transcribe.py:Transcribe --folder audio --output transcripts"""

from pathlib import Path

from batchmill.tasks import Artifact, Record, Task, torch_device


class Transcribe(Task):
    """Transcribe each recording in a folder with Whisper. ffmpeg decodes the audio."""

    batch_size = 16

    folder: Path
    output: Path
    model: str = "openai/whisper-tiny"

    def records(self):
        for path in sorted(self.folder.glob("*.wav")):
            yield Record.of_file(path, outputs=[f"{path.stem}.txt"])

    def load(self):
        from transformers import pipeline

        return pipeline("automatic-speech-recognition", model=self.model, device=torch_device())

    def process(self, transcribe, batch):
        # With timestamps, Whisper goes on past the first 30 seconds.
        results = transcribe([record.path.read_bytes() for record in batch], return_timestamps=True)
        for record, result in zip(batch, results, strict=True):
            yield Artifact(record, f"{record.path.stem}.txt", result["text"].strip() + "\n")
