"""Recordings as recorders and editors really leave them."""

import io

import av
import numpy as np
import pytest

from batchmill.common.errors import InputError
from batchmill.storage.inputs.audio import open_audio, wav_of
from batchmill.storage.inputs.media import file_in

RATE = 48_000
TONE = (0.5 * np.sin(np.arange(RATE) * 0.06)).astype(np.float32)


def recorded(container, codec, starts, *, rate=RATE, has_picture=False):
    """A second of sound at each of some times."""
    with av.open(content := io.BytesIO(), "w", container) as file:
        sound = file.add_stream(codec, rate=rate, layout="mono")
        if has_picture:
            picture = file.add_stream("mpeg4", rate=1, width=16, height=16)
            file.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])
        for start in starts:  # Whole frames of the codec, so that none spans a gap.
            for first in range(0, rate, size := 1024 if codec == "aac" else rate // 50):
                frame = av.AudioFrame.from_ndarray(TONE[None, :size], "fltp", "mono")
                frame.sample_rate, frame.pts = rate, start * rate + first
                file.mux(sound.encode(frame))
        file.mux(sound.encode())
    return content.getvalue()


@pytest.fixture
def heard(tmp_path):
    def decode(content):
        (tmp_path / "sound").write_bytes(content)
        return open_audio(tmp_path / "sound")

    return decode


@pytest.mark.parametrize(
    ("container", "codec", "starts", "has_picture"),
    [
        ("mp4", "aac", [3], True),
        ("matroska", "aac", [2, 6], True),
        ("webm", "libopus", [0, 5], False),
        ("mpegts", "aac", [4], True),
    ],
)
def test_sound_lies_where_the_container_has_it(heard, container, codec, starts, has_picture):
    audio = heard(recorded(container, codec, starts, has_picture=has_picture))
    seconds = range(round(audio.duration))
    middles = [audio.samples[int((n + 0.4) * audio.rate) :][:2000] for n in seconds]
    assert [n for n in seconds if abs(middles[n]).max() > 0.1] == starts


def test_joined_mp3s_of_two_rates_are_whole(heard):
    parts = [recorded("mp3", "mp3", range(3), rate=rate) for rate in (16_000, RATE)]
    assert heard(b"".join(parts)).duration == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize(("container", "codec"), [("aiff", "pcm_s16be"), ("mp4", "aac")])
def test_joined_files_of_which_only_the_first_would_play_are_refused(heard, container, codec):
    with pytest.raises(InputError, match="files in one"):
        heard(2 * recorded(container, codec, [0]))


def test_a_piece_that_was_copied_out_of_a_flac_is_not_cut_off(heard):
    whole = recorded("flac", "flac", range(4))
    with av.open(io.BytesIO(whole)) as file:
        starts = [packet.pos for packet in file.demux() if packet.size]
    piece = whole[: starts[0]] + whole[starts[len(starts) // 4] : starts[len(starts) // 2]]
    assert heard(piece).duration == pytest.approx(1, abs=0.15)


def test_channels_that_cancel_out_are_not_mixed_whatever_a_click_says(heard):
    left = np.tile(TONE[:16_000] / 10, 4)
    stereo = np.stack([left, -left])
    stereo[:, :400] = 0.9
    np.testing.assert_array_equal(heard(wav_of(stereo, 16_000)).samples[400:], left[400:])
    np.testing.assert_array_equal(heard(wav_of([left, 0 * left], 16_000)).samples, left / 2)


@pytest.mark.parametrize("scale", [1, 2**15, 2**31])
def test_a_cell_of_samples_is_audio_on_whichever_scale(heard, tmp_path, scale):
    cell = {"array": (TONE * scale).tolist(), "sampling_rate": 16_000, "path": "long/gone.wav"}
    np.testing.assert_allclose(heard(file_in(cell, tmp_path / "table")).samples, TONE, atol=1e-6)
