"""Tiny random models of each translation family, with the family's real tokenizer class."""

import io
import json

import random_models
import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

SIZES = {
    "d_model": 32,
    "max_position_embeddings": 128,
    "init_std": 0.5,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
    },
}


def _pieces(folder, texts):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=120, minloglevel=2
    )
    (folder / "pieces.spm").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return str(folder / "pieces.spm"), [
        (processor.id_to_piece(n), processor.get_score(n)) for n in range(3, 120)
    ]


def _vocabulary(folder, tokens):
    (folder / "ids.json").write_text(json.dumps({token: id_ for id_, token in enumerate(tokens)}))
    return str(folder / "ids.json")


def _t5(scratch):
    tokenizer = random_models.t5_tokenizer(scratch / "source")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    options = {"decoder_start_token_id": 0, "initializer_factor": 3.0}
    torch.manual_seed(1)
    config = transformers.T5Config(vocab_size=len(tokenizer), **sizes, **options)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        model.shared.weight[[0, *range(len(tokenizer) - 100, len(tokenizer))]] *= 0.05
    return _saved(scratch, model, tokenizer)


def build(family, scratch, texts):
    if family == "t5":
        return _t5(scratch)
    spm, scored = _pieces(scratch, texts)
    specials, pieces = ["<s>", "<pad>", "</s>", "<unk>"], [piece for piece, _ in scored]
    options = {"decoder_start_token_id": 2, "scale_embedding": True}
    if family == "mbart50":
        tokenizer = transformers.MBart50Tokenizer(
            vocab=[(t, 0.0) for t in ("<unk>", "<s>", "</s>")] + scored
        )
        kind, size = "MBartForConditionalGeneration", len(tokenizer)
    elif family == "nllb":
        letters = sorted(set("".join(texts).replace(" ", "▁")))
        ids = {token: id_ for id_, token in enumerate(specials + letters)}
        tokenizer = transformers.NllbTokenizer(
            vocab=ids, merges=[], extra_special_tokens=FAIRSEQ_LANGUAGE_CODES
        )
        kind, size = "M2M100ForConditionalGeneration", len(tokenizer)
    elif family == "m2m100":
        tokenizer = transformers.M2M100Tokenizer(_vocabulary(scratch, specials + pieces), spm)
        kind = "M2M100ForConditionalGeneration"
        size = max(tokenizer.lang_token_to_id.values()) + 1 + tokenizer.num_madeup_words
    else:
        codes = [">>fra<<", ">>spa<<"] if family == "marian for several" else []
        tokenizer = transformers.MarianTokenizer(
            spm, spm, _vocabulary(scratch, ["</s>", "<unk>", *codes, *pieces, "<pad>"])
        )
        kind, size = "MarianMTModel", len(tokenizer)
        options = {"decoder_start_token_id": size - 1, "pad_token_id": size - 1, "eos_token_id": 0}
    torch.manual_seed(1)
    architecture = getattr(transformers, kind)
    model = architecture(architecture.config_class(vocab_size=size, **SIZES, **options)).eval()
    with torch.no_grad():
        # Real models never give padding or a language code in mid-sentence; random ones would.
        embeddings = model.get_input_embeddings().weight
        embeddings[[n for n in range(size) if n >= 120 or n == model.config.pad_token_id]] *= 0.05
        embeddings[model.config.pad_token_id] = 0
    return _saved(scratch, model, tokenizer)


def _saved(scratch, model, tokenizer):
    model.save_pretrained(scratch / "source")
    tokenizer.save_pretrained(scratch / "source")
    return scratch / "source", model, tokenizer
