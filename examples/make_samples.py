"""Make small inputs to try each task on: python examples/make_samples.py [FOLDER [KIND...]]"""

import functools
import itertools
import json
import pickle
import shutil
import sys
import wave
from pathlib import Path

import numpy as np

CAPTIONS = Path(__file__).with_name("captions")
# This Piper voice was trained on LJ Speech (Keith Ito and Linda Johnson; public domain).
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
VOICE_RATE = 22_050
SPOKEN = {
    "door": "Please close the door.",
    "garden": "My sister grows apples and potatoes in the small garden behind her house.",
    "library": "The library opens in the morning, and many children come there after school.",
    "morning": "Good morning, everyone.",
    "train": "The last train to the city was late because of the heavy snow last night.",
    "water": "The water is very cold.",
}


def text(folder):
    shutil.copytree(CAPTIONS, folder / "captions", dirs_exist_ok=True)
    captions = [row["caption"] for row in json.loads((CAPTIONS / "jsons/sample.json").read_text())]
    (folder / "english.txt").write_text("".join(f"{caption}\n" for caption in captions[:8]))
    (folder / "reviews").mkdir(exist_ok=True)
    (folder / "reviews/kettle.txt").write_text("It boils in a minute, and I love it.")
    (folder / "reviews/toaster.txt").write_text("It burns every slice. A waste of money.")


def dna_tokenizer(folder, specials=("<unk>", "<pad>", "<mask>", "<cls>")):
    """A tokenizer with the Nucleotide Transformer's vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    kmers = map("".join, itertools.product("ATCG", repeat=6))
    (folder / "vocab.txt").write_text("\n".join([*specials, *kmers, *"ATCGN"]))
    settings = {"tokenizer_class": "EsmTokenizer", "eos_token": None, "model_max_length": 1000}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def dna(folder):
    dna_tokenizer(folder / "dna-tokenizer")
    chance, tables = np.random.default_rng(0), folder / "dna/promoters/core"
    tables.mkdir(parents=True, exist_ok=True)
    for split in ("train", "dev", "test"):
        rows = [
            f"{''.join(chance.choice(list('ACGT'), 70))},{number % 2}\n" for number in range(40)
        ]
        (tables / f"{split}.csv").write_text("sequence,label\n" + "".join(rows))


def images(folder, count=6, size=(160, 120)):
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng(0)
    for number in range(count):
        blots = chance.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
        Image.fromarray(blots).resize(size).save(folder / f"picture{number}.jpg")
    return sorted(folder.iterdir())


def siglip(folder):
    images(folder / "images")
    (folder / "classes.txt").write_text("{0: 'tench, Tinca tinca', 1: 'crane', 2: 'crane'}")


@functools.cache
def _voice():
    import huggingface_hub
    import piper

    name, file = VOICE
    model, settings = (huggingface_hub.hf_hub_download(name, file + end) for end in ("", ".json"))
    return piper.PiperVoice.load(model, settings)


@functools.cache
def spoken(sentence):
    """Its 16-bit samples at VOICE_RATE. Without noise, they are the same each time."""
    import piper

    pieces = _voice().synthesize(sentence, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([piece.audio_int16_array for piece in pieces])


def speech(folder):
    """audio/NAME.wav for each of SPOKEN, and clips.json, which lists them. Needs piper-tts.

    Three are under 3 seconds, and three over.
    """
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for name, sentence in SPOKEN.items():
        with wave.open(str(folder / f"audio/{name}.wav"), "wb") as file:
            file.setparams((1, 2, VOICE_RATE, 0, "NONE", ""))
            file.writeframes(spoken(sentence).tobytes())
    clips = [
        {"segment_id": name, "audio_path": f"audio/{name}.wav", "text": sentence}
        | {"caption": f"A woman calmly says something about the {name}."}
        for name, sentence in SPOKEN.items()
    ]
    (folder / "clips.json").write_text(json.dumps(clips, indent=2))
    return folder / "audio"


def parity(folder, layers=5, width=8, features=161, letters=6):
    """A streaming LSTM with DeepSpeech2's inputs and outputs, its export, and a case."""
    import onnx
    import paddle

    class Streaming(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            sizes = [features] + [width] * (layers - 1)
            self.lstms = paddle.nn.LayerList([paddle.nn.LSTM(size, width) for size in sizes])
            self.out = paddle.nn.Linear(width, letters)

        def forward(self, audio, lengths, h, c):
            hs, cs = [], []
            for layer, lstm in enumerate(self.lstms):
                audio, (new_h, new_c) = lstm(audio, (h[layer : layer + 1], c[layer : layer + 1]))
                hs.append(new_h)
                cs.append(new_c)
            letters = paddle.nn.functional.softmax(self.out(audio))
            return letters, lengths + lengths, paddle.concat(hs), paddle.concat(cs)

    paddle.seed(0)
    model, folder = Streaming(), folder / "speech"
    model.eval()
    shapes = {
        "audio_chunk": ([None, None, features], "float32"),
        "audio_chunk_lens": ([None], "int64"),
        "chunk_state_h_box": ([layers, None, width], "float32"),
        "chunk_state_c_box": ([layers, None, width], "float32"),
    }
    weights = {"out_w": model.out.weight.numpy(), "out_b": model.out.bias.numpy()}
    nodes = ["x0 = Transpose <perm = [1, 0, 2]> (audio_chunk)"]
    for n, lstm in enumerate(model.lstms):
        # Paddle's gates are in the order i, f, c, o, and ONNX's in the order i, o, f, c.
        w, r, *biases = (
            np.concatenate([np.split(p.numpy(), 4)[g] for g in (0, 3, 1, 2)])
            for p in lstm.parameters()[:4]
        )
        weights |= {
            f"w{n}": w[None],
            f"r{n}": r[None],
            f"b{n}": np.concatenate(biases)[None],
            f"at{n}": np.array([n]),
        }
        nodes += [
            *(f"{state}{n} = Gather(chunk_state_{state}_box, at{n})" for state in "hc"),
            f"y{n}, nh{n}, nc{n} = LSTM <hidden_size = {width}> "
            f'(x{n}, w{n}, r{n}, b{n}, "", h{n}, c{n})',
            f"x{n + 1} = Squeeze(y{n}, at1)",
        ]
    nodes += [
        f"last = Transpose <perm = [1, 0, 2]> (x{layers})",
        "scores = MatMul(last, out_w)  biased = Add(scores, out_b)  letters = Softmax(biased)",
        "lengths = Add(audio_chunk_lens, audio_chunk_lens)",
        *(
            f"{s} = Concat <axis = 0> ({', '.join(f'n{s}{n}' for n in range(layers))})"
            for s in "hc"
        ),
    ]
    export = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> speech (float[L,B,H] chunk_state_c_box, '
        "float[L,B,H] chunk_state_h_box, int64[B] audio_chunk_lens, float[B,T,F] audio_chunk) => "
        f"(float[B,T,V] letters, int64[B] lengths, float[?,B,H] h, float[?,B,H] c) "
        f"{{ {' '.join(nodes)} }}"
    )
    export.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    specs = [paddle.static.InputSpec(shape, dtype, name) for name, (shape, dtype) in shapes.items()]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), str(folder / "avg_1.jit"))
    onnx.save(export, folder / "model.old.onnx")
    state = np.zeros((layers, 1, width), np.float32)
    case = {
        "audio_chunk": np.random.default_rng(0).normal(size=(1, 7, features)).astype(np.float32),
        "audio_chunk_lens": np.array([7]),
        "chunk_state_h_box": state,
        "chunk_state_c_bos": state,  # As real pickles spell it.
    }
    (folder / "static_ds2online_inputs.pickle").write_bytes(pickle.dumps(case))


if __name__ == "__main__":
    target = Path(sys.argv[1] if sys.argv[1:] else "demo")
    makers = {maker.__name__: maker for maker in (text, dna, siglip, speech, parity)}
    target.mkdir(parents=True, exist_ok=True)
    for kind in sys.argv[2:] or makers:
        makers[kind](target)
