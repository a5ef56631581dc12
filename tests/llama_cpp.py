"""SmolLM2 as a GGUF file."""

import gguf
from safetensors.torch import load_file

from art_unsloth.model_files import find_model_file, read_model_json


def write_gguf(model, path):
    config, tokenizer = (read_model_json(model, f) for f in ("config.json", "tokenizer.json"))
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(read_model_json(model, "tokenizer_config.json")["chat_template"])
    names, size = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
        config["hidden_size"] // heads,
    )
    for name, weight in load_file(find_model_file(model, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            weight = weight.view(-1, 2, size // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        values = weight.float() if weight.ndim == 1 else weight.half()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
