"""Models with random weights. With tokenizers of their own, they need no network."""

import io
import json
import string

import make_samples
import sentencepiece
import torch
import transformers

_ROWS = json.loads((make_samples.CAPTIONS / "jsons/sample.json").read_text())
_CAPTIONS = [row["caption"] for row in _ROWS]


def _encoder(width, layers, heads, inner):
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }


_TINY = _encoder(32, 1, 2, 32)


def t5_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CAPTIONS), model_writer=model, vocab_size=400, minloglevel=2,
        hard_vocab_limit=False, pad_id=0, eos_id=1, unk_id=2, bos_id=-1,
    )  # fmt: skip
    (folder / "spiece.model").write_bytes(model.getvalue())
    return transformers.T5Tokenizer.from_pretrained(folder)


def t5(folder, *, tiny):
    """flan-t5-large's encoder."""
    names = ("d_model", "d_kv", "d_ff", "num_layers", "num_heads")
    shape = dict(zip(names, (32, 8, 64, 2, 4) if tiny else (1024, 64, 2816, 24, 16), strict=True))
    config = transformers.T5Config(**shape, feed_forward_proj="gated-gelu")
    return _save(folder, transformers.T5EncoderModel, config, t5_tokenizer(folder))


def bert(folder, *, tiny):
    """all-MiniLM-L6-v2."""
    words = sorted({word.strip(".,").lower() for text in _CAPTIONS for word in text.split()})
    digits = [prefix + digit for prefix in ("", "##") for digit in "0123456789"]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *digits, *words])
    tokenizer = transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
    config = transformers.BertConfig(**_TINY if tiny else _encoder(384, 6, 12, 1536))
    return _save(folder, transformers.BertModel, config, tokenizer)


def bert_without_layers(folder):
    """It costs next to nothing beside all-MiniLM-L6-v2's tokenizer, which is downloaded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    config = transformers.BertConfig(**_encoder(384, 0, 12, 1536))
    return _save(folder, transformers.BertModel, config, tokenizer)


def clip(folder, *, tiny):
    """The image tower of CLIP ViT-B/32. Tiny, it costs next to nothing beside its processor."""
    config = transformers.CLIPVisionConfig(**_TINY if tiny else _encoder(768, 12, 12, 3072))
    return _save(folder, transformers.CLIPVisionModel, config, transformers.CLIPImageProcessorPil())


def whisper(folder):
    """It is so sure of its nonsense that even sampling gives the same words each time."""
    marks = ["startoftranscript", "en", "translate", "transcribe", "startoflm", "startofprev"]
    marks = [f"<|{name}|>" for name in ["endoftext", *marks, "nospeech", "notimestamps"]]
    vocab = {token: n for n, token in enumerate([*string.ascii_lowercase, *marks])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocab, merges=[], extra_special_tokens=marks)
    end = vocab[marks[0]]
    shape = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in shape.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end),
        vocab_size=len(vocab) + 1501, d_model=32, decoder_start_token_id=end + 1, init_std=0.5,
        suppress_tokens=list(range(end + 1, len(vocab))), begin_suppress_tokens=[end],
    )  # fmt: skip

    def sure_of_itself(config):
        model = transformers.WhisperForConditionalGeneration(config)
        model.model.decoder.layer_norm.weight.data *= 1000
        return model

    return _save(folder, sure_of_itself, config, tokenizer)


def llama(folder):
    """A tiny chat model. Its large weights leave few near ties between tokens."""
    tokenizer = t5_tokenizer(folder)
    tokenizer.chat_template = "{{ messages[-1].content }}"
    config = transformers.LlamaConfig(
        **_encoder(64, 2, 4, 96), num_key_value_heads=2, vocab_size=len(tokenizer),
        eos_token_id=list(range(1, len(tokenizer), 40)), initializer_range=0.5,
    )  # fmt: skip
    return _save(folder, transformers.LlamaForCausalLM, config, tokenizer)


def _save(folder, kind, config, preprocessor):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    preprocessor.save_pretrained(folder)
    return folder
