"""Decoding a recording, in whichever container, rate and number of channels."""

import io
import math
import re
import struct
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
# These count their samples, and have no clock that could jump.
_WITHOUT_A_CLOCK = {"wav", "w64", "aiff", "flac", "mp3", "aac"}
_FRAME_COUNT = re.compile(b"Xing|Info|VBRI")
_STRAY_PACKETS = 8  # As sound, these would last a fifth of a second.
_OGG_HEADER_BYTES = 27
_UNKNOWN_SIZE = 0x7FFF0000  # A WAV that was written to a pipe declares at least this size.
_SHORTEST_GAP, _LONGEST_GAP = 0.1, 4 * 3600
_LONGEST_GAP_IN_A_BROADCAST = 10  # Its clock may be reset. The limit is FFmpeg's.
_CANCELLED_ENERGY = 0.1
_LOUDEST_OVERSHOOT = 2
_INTEGER_SCALES = (2**15, 2**23, 2**31)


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

    content, frames = file.read_bytes(), None
    try:
        # Allow no protocol, or a playlist would make FFmpeg open other files or URLs.
        options = {"protocol_whitelist": "none"}
        with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as opened:
            if not opened.streams.audio:
                raise InputError(f"{file} holds no sound. Remove it")
            stream = opened.streams.audio[0]
            declared = _declared_seconds(opened, stream, content)
            is_lossless = opened.format.name in ("wav", "aiff", "flac") and stream.codec.lossless
            frames = _Frames(opened, stream, len(content))
            clock = _Clock(opened, file)
            audio = Audio(_in_range(_decode(frames, clock, rate)), rate)
            # A stream that was copied out of a longer FLAC still declares the length of that.
            if opened.format.name == "flac" and frames.ends_whole:
                declared = 0
    except av.error.FFmpegError as error:
        is_cut = (frames and frames.is_at_end) or _lacks_its_end(content)
        advice = "Copy it again" if is_cut else "Remove or convert it"
        raise InputError(
            f"{file} is damaged, or is not audio ({error.strerror}). {advice}"
        ) from error
    missing = declared - audio.duration
    slack = max(_MISSING_SECONDS, _MISSING_SHARE * audio.duration)
    if missing > (_MISSING_LOSSLESS_SECONDS if is_lossless else slack):
        raise InputError(f"{file} ends {missing:.1f} s too early. Copy it again")
    if content.startswith(b"OggS") and not _ends_with_a_whole_page(content):
        raise InputError(f"{file} ends too early. Copy it again")
    if kind := _joined_kind(content):
        raise InputError(f"{file} is several {kind} files in one. Join them with an audio tool")
    if not np.isfinite(audio.samples.sum(dtype=np.float64)):
        raise InputError(f"{file} has samples that are not numbers. Export it again")
    return audio


def wav_of(samples: Any, rate: Any) -> bytes | None:
    """A WAV file of the numbers in a cell, with one list or one for each channel."""
    try:
        values, rate = np.atleast_2d(np.asarray(samples, "<f4")), int(rate)
        if values.shape[0] <= values.shape[1] or not values.size:
            values = values.T
        _, channels = values.shape
        form = struct.pack("<HHIIHH", 3, channels, rate, 4 * channels * rate, 4 * channels, 32)
    except (ValueError, TypeError, struct.error):
        return None
    sizes = struct.pack("<I", len(form)), struct.pack("<I", values.nbytes)
    body = b"WAVEfmt %b%bdata%b%b" % (sizes[0], form, sizes[1], values.tobytes())
    return b"RIFF" + struct.pack("<I", len(body)) + body


class _Frames:
    def __init__(self, opened: Any, stream: Any, size: int) -> None:
        self._opened, self._stream, self._size = opened, stream, size
        self.is_at_end = False
        """Whether the latest packet has the file's last byte."""
        self.ends_whole = False

    def __iter__(self) -> Iterator[Any]:
        import av.error

        # Tags at the end of an MP3, or between MP3s that were joined, come as packets of no sound.
        spare = _STRAY_PACKETS if self._opened.format.name == "mp3" else 0
        is_empty, refusal = True, None
        for packet in self._opened.demux(self._stream):
            self.is_at_end |= (packet.pos or 0) + packet.size == self._size
            try:
                frames = packet.decode()
            except av.error.InvalidDataError as error:
                if (spare := spare - 1) < 0:
                    raise
                refusal = error
            else:
                is_empty = is_empty and not frames
                self.ends_whole |= self.is_at_end and bool(frames)
                yield from frames
        if is_empty and refusal:
            raise refusal


class _Clock:
    """Where the container has each frame begin, as a player would."""

    def __init__(self, opened: Any, file: Path) -> None:
        import av.format

        self._file, self._is_kept = file, opened.format.name not in _WITHOUT_A_CLOCK
        self._may_be_reset = opened.format.flags & av.format.Flags.ts_discont.value
        self._expected = (opened.start_time or 0) / 1e6

    def silence_before(self, frame: Any) -> float:
        gap = frame.time - self._expected if self._is_kept and frame.time is not None else 0
        self._expected += frame.samples / frame.sample_rate
        if abs(gap) < _SHORTEST_GAP:  # Timestamps are rounded. True drift adds up until it counts.
            return 0
        self._expected += gap
        if gap < 0 or (self._may_be_reset and gap > _LONGEST_GAP_IN_A_BROADCAST):
            return 0
        if gap > _LONGEST_GAP:
            raise InputError(
                f"{self._file} has a gap of {gap / 3600:.0f} hours in its timestamps. "
                "Convert it to FLAC, which closes the gap"
            )
        return gap


def _decode(frames: _Frames, clock: _Clock, rate: int) -> np.ndarray:
    import av

    pieces, resampler, kind = [], None, None
    for frame in frames:
        previous, kind = kind, (frame.format.name, frame.layout.name, frame.sample_rate)
        silence = clock.silence_before(frame)
        if kind != previous or silence:  # A resampler takes only one kind of frame.
            pieces += [out.to_ndarray() for out in resampler.resample(None)] if resampler else []
            pieces += [np.zeros((1, round(silence * rate)), np.float32)]
            resampler = av.AudioResampler("fltp", None, rate)
        frame.pts = None
        pieces += [out.to_ndarray() for out in resampler.resample(frame)] if resampler else []
    pieces += [out.to_ndarray() for out in resampler.resample(None)] if resampler else []
    return _mixed(pieces, rate) if pieces else np.zeros(0, np.float32)


def _mixed(pieces: list[np.ndarray], rate: int) -> np.ndarray:
    """Mix down to mono.

    Where the channels cancel out, as when one is wired in reverse, take the first instead. That is
    judged for each second, so that one loud click decides nothing.
    """
    first = np.concatenate([piece[0] for piece in pieces])
    if all(len(piece) == 1 for piece in pieces) or not len(first):
        return first
    mean = np.concatenate([piece.mean(0) for piece in pieces])
    starts = np.arange(0, len(first), rate)
    of_first, of_mean = (np.add.reduceat(np.square(each), starts) for each in (first, mean))
    is_cancelled = of_mean < _CANCELLED_ENERGY * of_first
    if 2 * is_cancelled.sum() > np.count_nonzero(of_first):
        return first
    np.copyto(mean, first, where=is_cancelled.repeat(rate)[: len(first)])
    return mean


def _in_range(samples: np.ndarray) -> np.ndarray:
    """Floats may be on the scale of the integers that they were made from."""
    peak = max(float(samples.max(initial=0)), -float(samples.min(initial=0)))
    if not _LOUDEST_OVERSHOOT < peak < math.inf:
        return samples
    scale = next((each for each in _INTEGER_SCALES if peak <= _LOUDEST_OVERSHOOT * each), peak)
    is_merely_loud = peak < scale / 1000 and scale == _INTEGER_SCALES[0]
    return samples / np.float32(peak if is_merely_loud else scale)


def _lacks_its_end(content: bytes) -> bool:
    """Whether a file that FFmpeg refuses is empty, or is an MP4 without its index."""
    return not content or (content[4:8] == b"ftyp" and b"moov" not in content)


def _declared_seconds(opened: Any, stream: Any, content: bytes) -> float:
    """The length that a file declares, or 0 where FFmpeg only estimates it."""
    container = opened.format.name.partition(",")[0]
    if container == "matroska" and len(opened.streams) == 1:
        return ((opened.duration or 0) - (opened.start_time or 0)) / 1e6
    if container in _EXACT_LENGTH or (container == "mp3" and _is_shorter_than_declared(content)):
        return float((stream.duration or 0) * (stream.time_base or 0))
    return _seconds_in_header(content)


def _is_shorter_than_declared(mp3: bytes) -> bool:
    """An MP3 may count its bytes in its first frame, after any ID3 tag. Joined ones have more."""
    has_tag = mp3.startswith(b"ID3")
    start = 10 + sum(byte << 7 * n for n, byte in enumerate(mp3[9:5:-1])) if has_tag else 0
    if not (found := _FRAME_COUNT.search(mp3, start, start + 64)):
        return False
    at = found.start() + (10 if found[0] == b"VBRI" else 12)
    return len(mp3) - start < int.from_bytes(mp3[at : at + 4])


def _ends_with_a_whole_page(ogg: bytes) -> bool:
    """Ogg declares no length, so only a partial last page shows that a file was cut off."""
    at = 0
    while ogg.startswith(b"OggS", at):
        lengths = at + _OGG_HEADER_BYTES
        count = sum(ogg[lengths - 1 : lengths])
        at = lengths + count + sum(ogg[lengths : lengths + count])
    return at <= len(ogg)


def _joined_kind(content: bytes) -> str | None:
    """Of these formats, FFmpeg would read only the first of the files that `cat` has joined."""
    if (magic := content[:4]) in (b"RIFF", b"FORM"):
        size = int.from_bytes(content[4:8], "little" if magic == b"RIFF" else "big")
        is_joined = content.startswith(magic, 8 + size)
        return ("WAV" if magic == b"RIFF" else "AIFF") if is_joined else None
    boxes, at = [], 0
    while content[4:8] == b"ftyp" and (size := int.from_bytes(content[at : at + 4])) >= 8:
        boxes.append(content[at + 4 : at + 8])
        at += size
    return "MP4" if boxes.count(b"moov") > 1 else None


def _seconds_in_header(content: bytes) -> float:
    """The length in the header of a truncated WAV, which FFmpeg would not report. Otherwise 0."""
    form, data = content.find(b"fmt ", 12, 4096), content.find(b"data", 12, 4096)
    if not content.startswith(b"RIFF") or min(form, data) < 0:
        return 0
    per_second = int.from_bytes(content[form + 16 : form + 20], "little")
    size = int.from_bytes(content[data + 4 : data + 8], "little")
    is_cut = len(content) - data < size < _UNKNOWN_SIZE
    return size / per_second if is_cut and per_second else 0
