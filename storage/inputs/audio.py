"""Decoding a recording, in whichever container, rate and number of channels."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import InputError, require_extra

DEFAULT_RATE = 16_000
_MISSING_LOSSLESS_SECONDS = 0.02
# Lossy encoders pad and trim, so only a recording that is this much too short counts as cut off.
_MISSING_SECONDS, _MISSING_SHARE = 0.5, 0.02
_EXACT_LENGTH = {"flac", "mov", "aiff"}
_FRAME_COUNT = re.compile(b"Xing|Info|VBRI")
_STRAY_PACKETS = 8  # As sound, these would last a fifth of a second.
_OGG_HEADER_BYTES = 27
_UNKNOWN_SIZE = 0x7FFF0000  # A WAV that was written to a pipe declares at least this size.
_CANCELLED_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Audio:
    """A recording in one channel. NumPy takes it as its samples."""

    samples: np.ndarray
    """float32, from -1 to 1."""
    rate: int

    @property
    def duration(self) -> float:
        return len(self.samples) / self.rate

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes

    def __len__(self) -> int:
        return len(self.samples)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.samples, dtype, copy=copy)


def open_audio(file: Path, rate: int = DEFAULT_RATE) -> Audio:
    require_extra("audio", "av", needed_for="Reading audio")
    import av.error

    content = file.read_bytes()
    try:
        # Allow no protocol, or a playlist would make FFmpeg open other files or URLs.
        options = {"protocol_whitelist": "none"}
        with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as opened:
            if not opened.streams.audio:
                raise InputError(f"{file} holds no sound. Remove it")
            stream = opened.streams.audio[0]
            declared = _declared_seconds(opened, stream, content)
            is_lossless = opened.format.name in ("wav", "aiff", "flac") and stream.codec.lossless
            audio = Audio(_decode(_frames(opened, stream), rate), rate)
    except av.error.FFmpegError as error:
        raise InputError(
            f"{file} is damaged, or is not audio ({error.strerror}). Copy it again"
        ) from error
    missing = declared - audio.duration
    slack = max(_MISSING_SECONDS, _MISSING_SHARE * audio.duration)
    if missing > (_MISSING_LOSSLESS_SECONDS if is_lossless else slack):
        raise InputError(f"{file} ends {missing:.1f} s too early. Copy it again")
    if content.startswith(b"OggS") and not _ends_with_a_whole_page(content):
        raise InputError(f"{file} ends too early. Copy it again")
    if content.startswith(b"RIFF") and content.startswith(b"RIFF", _end_of_riff(content)):
        raise InputError(f"{file} is several WAV files in one. Join them with an audio tool")
    if not np.isfinite(audio.samples.sum(dtype=np.float64)):
        raise InputError(f"{file} has samples that are not numbers. Export it again")
    return audio


def _frames(opened: Any, stream: Any) -> Iterator[Any]:
    import av.error

    # Tags at the end of an MP3, or between MP3s that were joined, come as packets without sound.
    spare = _STRAY_PACKETS if opened.format.name == "mp3" else 0
    is_empty, refusal = True, None
    for packet in opened.demux(stream):
        try:
            frames = packet.decode()
        except av.error.InvalidDataError as error:
            if (spare := spare - 1) < 0:
                raise
            refusal = error
        else:
            is_empty = is_empty and not frames
            yield from frames
    if is_empty and refusal:
        raise refusal


def _decode(frames: Any, rate: int) -> np.ndarray:
    import av

    pieces, resampler, kind = [], None, None
    for frame in frames:
        previous, kind = kind, (frame.format.name, frame.layout.name, frame.sample_rate)
        if kind != previous:  # A resampler takes only one kind of frame.
            pieces += [out.to_ndarray() for out in resampler.resample(None)] if resampler else []
            resampler = av.AudioResampler("fltp", None, rate)
        frame.pts = None
        pieces += [out.to_ndarray() for out in resampler.resample(frame)] if resampler else []
    pieces += [out.to_ndarray() for out in resampler.resample(None)] if resampler else []
    return _mixed(pieces) if pieces else np.zeros(0, np.float32)


def _mixed(pieces: list[np.ndarray]) -> np.ndarray:
    """Mix down to mono.

    Where the channels cancel out, as when one is wired in reverse, take the first instead.
    """
    first = np.concatenate([piece[0] for piece in pieces])
    if all(len(piece) == 1 for piece in pieces):
        return first
    mean = np.concatenate([piece.mean(0) for piece in pieces])
    return first if np.abs(mean).max() < _CANCELLED_SHARE * np.abs(first).max() else mean


def _declared_seconds(opened: Any, stream: Any, content: bytes) -> float:
    """The length that a file declares, or 0 where FFmpeg only estimates it."""
    container = opened.format.name.partition(",")[0]
    if container == "matroska" and len(opened.streams) == 1:
        return ((opened.duration or 0) - (opened.start_time or 0)) / 1e6
    if container in _EXACT_LENGTH or (container == "mp3" and _counts_its_frames(content)):
        return float((stream.duration or 0) * (stream.time_base or 0))
    return _seconds_in_header(content)


def _counts_its_frames(mp3: bytes) -> bool:
    """Whether an MP3 has a frame count. That is in its first frame, after any ID3 tag."""
    has_tag = mp3.startswith(b"ID3")
    start = 10 + sum(byte << 7 * n for n, byte in enumerate(mp3[9:5:-1])) if has_tag else 0
    return bool(_FRAME_COUNT.search(mp3, start, start + 64))


def _ends_with_a_whole_page(ogg: bytes) -> bool:
    """Ogg declares no length, so only a partial last page shows that a file was cut off."""
    at = 0
    while ogg.startswith(b"OggS", at):
        lengths = at + _OGG_HEADER_BYTES
        count = sum(ogg[lengths - 1 : lengths])
        at = lengths + count + sum(ogg[lengths : lengths + count])
    return at <= len(ogg)


def _end_of_riff(content: bytes) -> int:
    return 8 + int.from_bytes(content[4:8], "little")


def _seconds_in_header(content: bytes) -> float:
    """The length in the header of a truncated WAV, which FFmpeg would not report. Otherwise 0."""
    form, data = content.find(b"fmt ", 12, 4096), content.find(b"data", 12, 4096)
    if not content.startswith(b"RIFF") or min(form, data) < 0:
        return 0
    per_second = int.from_bytes(content[form + 16 : form + 20], "little")
    size = int.from_bytes(content[data + 4 : data + 8], "little")
    is_cut = len(content) - data < size < _UNKNOWN_SIZE
    return size / per_second if is_cut and per_second else 0
