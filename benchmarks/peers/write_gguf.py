"""Write a Llama checkpoint in fp32 as GGUF, for llama.cpp: write_gguf.py FOLDER OUTPUT."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

folder, output = Path(sys.argv[1]), sys.argv[2]
config, words = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(output, "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

tokens, special = sorted(words["model"]["vocab"], key=words["model"]["vocab"].get), len(words["added_tokens"])
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([gguf.TokenType.CONTROL] * special + [gguf.TokenType.NORMAL] * (len(tokens) - special))
writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in words["model"]["merges"]])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, weight in load_file(folder / "model.safetensors").items():
    if count := heads.get(name.split(".")[-2]):  # it turns neighbouring numbers of a head, not its two halves
        weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    writer.add_tensor(names.get_name(name, (".weight",)), weight)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
