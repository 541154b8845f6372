"""CapSpeech's preparation: batchmill run examples/capspeech_chain.py:manifest

Each object of demo/clips.json has a segment_id, an audio_path, a text and a caption. The phonemes
are eSpeak NG's, which comes with piper-tts.
"""

from batchmill.tasks import Audio, Drop, Join, T5Encode, task


@task
def measure(audio_path: Audio, *, shortest: float = 3, longest: float = 18):
    if not shortest <= audio_path.duration <= longest:
        return Drop("too short or too long")
    return {"duration": audio_path.duration}


def load_phonemizer():
    from piper.phonemize_espeak import EspeakPhonemizer

    return EspeakPhonemizer()


@task(load=load_phonemizer, queue="cpu")
def pronounce(phonemizer, text: str):
    return {"phonemes": " ".join(map("".join, phonemizer.phonemize("en-us", text)))}


clips = measure(input="demo/clips.json", output="out/clips", id_column="segment_id")
phonemes = pronounce(input=clips, output="out/phonemes")
states = T5Encode(input=clips, output="out/t5", model="google/flan-t5-small")
manifest = Join(input=[phonemes, states], output="out/manifest.jsonl")
