"""A resident Whisper model. Recordings go through it side by side, 30 seconds at a time."""

import itertools
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import InputError, thread_count
from ..ct2.translator import load_cublas
from .features import RATE, WINDOW_SAMPLES, log_mel

_WINDOWS_AT_ONCE = {"cpu": 5, "cuda": 32}
_GPU_LANES = 2
_SAMPLES_PER_TICK = RATE // 50
_MOST_TOKENS = 448
# Below this peak, which is -66 dB, the model would only make words up.
_SILENT_PEAK = 0.0005
# So would it for hiss or hum, whose loudness varies by less than this from tenth to tenth.
_STEADY_RANGE, _TENTH = 1.2, RATE // 10
# The thresholds and temperatures are those of the Whisper paper.
_LEAST_LOG_PROBABILITY, _MOST_COMPRESSION, _NO_SPEECH = -1.0, 2.4, 0.6
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_SAMPLES = 5


class Choices(NamedTuple):
    language: str | None
    to_english: bool
    beam_size: int


@dataclass
class Recording:
    samples: np.ndarray
    first_window: np.ndarray | None = None
    language: str | None = None
    heard: int = 0
    """The samples that are done."""
    segments: list[dict[str, Any]] = field(default_factory=list)
    is_doubtful: bool = False

    @property
    def window(self) -> np.ndarray:
        return self.samples[self.heard : self.heard + WINDOW_SAMPLES]

    def skip_silence(self) -> bool:
        """False at its end."""
        while len(window := self.window) and (silent := _silence_before_speech(window)):
            self.heard += silent
        return len(window) >= _SAMPLES_PER_TICK


def _silence_before_speech(window: np.ndarray) -> int:
    """The samples to pass over. The model times a window's first words within its first second."""
    is_sound = np.abs(window) >= _SILENT_PEAK
    if not is_sound.any() or _is_steady(window):
        return len(window)
    first = int(is_sound.argmax())
    return first - 2 * _TENTH if first > RATE else 0


def _is_steady(window: np.ndarray) -> bool:
    if len(window) < RATE:
        return False
    loudness = np.resize(window, (-(-len(window) // _TENTH), _TENTH)).std(axis=1)
    return bool(loudness.max() <= _STEADY_RANGE * loudness.min())


class _Reading(NamedTuple):
    tokens: list[int]
    log_probability: float
    compression: float
    no_speech: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech > _NO_SPEECH and self.log_probability < _LEAST_LOG_PROBABILITY

    @property
    def is_sound(self) -> bool:
        is_likely = self.log_probability >= _LEAST_LOG_PROBABILITY
        return self.is_silence or (is_likely and self.compression <= _MOST_COMPRESSION)


class Whisper:
    def __init__(
        self, folder: Path, tokenizer: Path, device: str, compute_type: str | None
    ) -> None:
        import ctranslate2
        import tokenizers

        if device == "cuda":
            load_cublas()
        # On a CPU, one batch per core beats all cores on one batch. Lanes share the weights.
        self._lanes = thread_count() if device == "cpu" else _GPU_LANES
        self._at_once, self._threads = _WINDOWS_AT_ONCE[device], ThreadPoolExecutor(self._lanes)
        self._as_storage = ctranslate2.StorageView.from_array
        self._engine: Any = ctranslate2.models.Whisper(
            str(folder),
            device=device,
            compute_type=compute_type or ("int8" if device == "cpu" else "auto"),
            inter_threads=self._lanes,
            intra_threads=1,
        )
        self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer))
        self._end = self._token("endoftext")
        self._first_tick = self._token("notimestamps") + 1

    def _token(self, name: str) -> int:
        return self._tokenizer.token_to_id(f"<|{name}|>") or 0

    def check(self, choices: Choices) -> None:
        if not self._engine.is_multilingual:
            if choices.to_english or choices.language not in (None, "en"):
                raise InputError("This model knows only English. Choose another --model.")
        elif choices.language and not (
            self._token("startoftranscript")
            < self._token(choices.language)
            < self._token("translate")
        ):
            raise InputError(
                f'Whisper has no --language "{choices.language}". Give a code such as en or de.'
            )

    def transcribe(self, recordings: Sequence[Recording], choices: Choices) -> None:
        """Fill in their segments and languages."""
        while unfinished := [recording for recording in recordings if recording.skip_silence()]:
            # Windows of like length end their search at like times.
            unfinished.sort(key=lambda recording: -len(recording.window))
            rounds = -(-len(unfinished) // (self._at_once * self._lanes))
            size = -(-len(unfinished) // (rounds * self._lanes))
            groups = [unfinished[n : n + size] for n in range(0, len(unfinished), size)]
            list(self._threads.map(self._hear, groups, itertools.repeat(choices)))

    def _hear(self, group: list[Recording], choices: Choices) -> None:
        features = np.stack([self._features_of(recording) for recording in group])
        encoded = self._encode(features)
        self._settle_languages(group, encoded, choices)
        prompts = [self._prompt(recording, choices) for recording in group]
        readings = self._read(encoded, prompts, beam_size=choices.beam_size)
        for recording, window, prompt, reading in zip(
            group, features, prompts, readings, strict=True
        ):
            if not reading.is_sound:
                reading = self._sample(window, prompt, reading)
                recording.is_doubtful |= not reading.is_sound
            self._advance(recording, [] if reading.is_silence else reading.tokens)

    def _encode(self, features: np.ndarray) -> Any:
        if self._engine.device != "cpu":
            return self._engine.encode(self._as_storage(features), to_cpu=False)
        # Attention takes memory for each window, and a core gains nothing from several at once.
        each = [self._engine.encode(self._as_storage(window[None])) for window in features]
        return self._as_storage(np.concatenate(list(map(np.asarray, each))))

    def _features_of(self, recording: Recording) -> np.ndarray:
        first, recording.first_window = recording.first_window, None
        if first is not None and not recording.heard and len(first) == self._engine.n_mels:
            return first
        return log_mel(recording.window, self._engine.n_mels)

    def _settle_languages(self, group: list[Recording], encoded: Any, choices: Choices) -> None:
        """A recording has the language of its first speech."""
        known = choices.language or (None if self._engine.is_multilingual else "en")
        detects = not known and not all(recording.segments for recording in group)
        guesses = self._engine.detect_language(encoded) if detects else [None] * len(group)
        for recording, guess in zip(group, guesses, strict=True):
            if not recording.segments:
                recording.language = guess[0][0].strip("<|>") if guess else known

    def _prompt(self, recording: Recording, choices: Choices) -> list[int]:
        """Without the text so far, with which one window's mistake would repeat in all the rest."""
        names = ["startoftranscript"]
        if self._engine.is_multilingual:
            names += [
                recording.language or "en",
                "translate" if choices.to_english else "transcribe",
            ]
        return list(map(self._token, names))

    def _read(self, features: Any, prompts: list[list[int]], **search: Any) -> list[_Reading]:
        results = self._engine.generate(
            features,
            prompts,
            max_length=_MOST_TOKENS,
            return_scores=True,
            return_no_speech_prob=True,
            **search,
        )
        readings = []
        for result in results:
            tokens = result.sequences_ids[0]
            text = self._text(tokens).encode()
            mean = result.scores[0] * len(tokens) / (len(tokens) + 1)  # With the end's token.
            compression = len(text) / len(zlib.compress(text))
            readings.append(_Reading(tokens, mean, compression, result.no_speech_prob))
        return readings

    def _sample(self, window: np.ndarray, prompt: list[int], searched: _Reading) -> _Reading:
        """A search that repeats itself, or is unsure, is tried again ever more freely."""
        encoded, tried = self._encode(window[None]), [searched]
        for temperature in _TEMPERATURES:
            freely = {"sampling_temperature": temperature, "sampling_topk": 0}
            tried += self._read(encoded, [prompt], beam_size=1, num_hypotheses=_SAMPLES, **freely)
            if tried[-1].is_sound:
                return tried[-1]
        return max(tried, key=lambda r: (r.compression <= _MOST_COMPRESSION, r.log_probability))

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._end])

    def _advance(self, recording: Recording, tokens: list[int]) -> None:
        """Take a window's segments. One that its edge has cut is left for the next window."""
        length, start, words, spans = len(recording.window), 0, [], []
        for token in tokens:
            if token < self._first_tick:
                words.append(token)
                continue
            at = min((token - self._first_tick) * _SAMPLES_PER_TICK, length)
            spans += [(start, at, words)] if words else []
            start, words = at, []
        is_last = recording.heard + length == len(recording.samples)
        # A segment that was begun and not ended shows that speech goes on.
        goes_on = bool(words) or (len(tokens) > 1 and min(tokens[-2:]) >= self._first_tick)
        done = spans[-1][1] if spans and goes_on else 0
        if not done or (is_last and length - done < RATE):
            done = length
            spans += [(start, length, words)] if words else []
        for start, end, words in spans:
            if (text := self._text(words)).strip():
                times = (round((recording.heard + at) / RATE, 3) for at in (start, end))
                recording.segments.append(
                    dict(zip(("start", "end"), times, strict=True), text=text)
                )
        recording.heard += done
