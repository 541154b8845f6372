"""llama.cpp's server, with a small Llama model from the hub."""

import json
import urllib.request
from pathlib import Path

import gguf
from safetensors.torch import load_file
from services import Server, program


class LlamaServer(Server):
    def __init__(self, model_folder):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        write_gguf(Path(model_folder), self.folder / "model.gguf")

    def command(self):
        address = ["--host", "127.0.0.1", "--port", self.port]
        return [
            program("llama-server"),
            "-m",
            "model.gguf",
            *address,
            "-np",
            4,
            "-c",
            2048,
            "-t",
            1,
        ]

    def ping(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{self.port}/health").close()


def write_gguf(folder, file):
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
        if count := heads.get(name.split(".")[-2]):
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape_as(tensor)
        array = (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {t["content"] for t in tokenizer["added_tokens"]}
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
