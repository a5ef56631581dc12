"""Tiny random models of each family, with the real chat templates and special tokens."""

from importlib.util import find_spec
from pathlib import Path

FAMILIES = {
    "qwen2": {
        "template": "qwen2_5.jinja",
        "named": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        "special": ["<|im_start|>", "<|vision_pad|>"],
        "plain": ["<tool_call>", "</tool_call>"],
        "stops": ["<|im_end|>", "<|endoftext|>"],
        "config": {"tie_word_embeddings": True},
    },
    "llama": {
        "template": "llama3_1.jinja",
        "named": {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        "special": [
            *("<|end_of_text|>", "<|finetune_right_pad_id|>", "<|start_header_id|>"),
            *("<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"),
        ],
        "plain": [],
        "stops": ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
        "config": {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 256,
            }
        },
    },
}

_QWEN3 = FAMILIES["qwen2"] | {
    "special": [
        "<|im_start|>",
        "<|vision_pad|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ],
    "plain": [
        f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")
    ],
    "config": {"tie_word_embeddings": True, "head_dim": 32},
}
_GEMMA = {
    "head_dim": 32,
    "sliding_window": 64,
    "pad_token_id": 258,
    "layer_types": ["sliding_attention", "full_attention"],
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
FAMILIES |= {
    "qwen3": _QWEN3 | {"template": "qwen3.jinja"},
    "qwen3_5": _QWEN3
    | {
        "template": "qwen3_5_think.jinja",
        "config": {
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"],
            **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
            **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
        },
        "vision": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 128,
        },
    },
    "smollm3": _QWEN3
    | {"template": "HuggingFaceTB/SmolLM3-3B", "config": {"num_hidden_layers": 4}},
    "llama3_2": FAMILIES["llama"] | {"template": "llama3_2.jinja", "type": "llama"},
    "gemma3": {
        "template": "gemma3.jinja",
        "named": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
        "special": ["<start_of_turn>", "<end_of_turn>"],
        "plain": [],
        "stops": ["<eos>", "<end_of_turn>"],
        "config": _GEMMA,
        "vision": _TOWER | {"image_size": 32, "patch_size": 2},
    },
    "gemma4": {
        "template": "gemma4_v5.jinja",
        "named": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
        "special": [
            *(
                mark
                for tag in ("turn", "tool", "tool_call", "tool_response", "channel", "image")
                for mark in (f"<|{tag}>", f"<{tag}|>")
            ),
            *('<|"|>', "<|think|>", "<|image|>", "<|audio|>", "<|video|>"),
        ],
        "plain": [],
        "stops": ["<eos>", "<turn|>"],
        "config": _GEMMA
        | {
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 300,
        },
        "vision": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    },
    "gpt_oss": {  # its template alone, as its architecture is not dense
        "template": "gptoss.jinja",
        "type": "llama",
        "named": {"eos_token": "<|return|>", "pad_token": "<|endoftext|>"},
        "special": [
            f"<|{x}|>" for x in ("start", "end", "channel", "message", "constrain", "call")
        ],
        "plain": [],
        "stops": ["<|return|>", "<|endoftext|>"],
        "config": {},
    },
}


def real_template(file):
    """TRL's copy, or that of a model on the hub."""
    if "/" in file:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(file, "chat_template.jinja")).read_text()
    # Found without importing TRL, which must not come before Unsloth.
    return (Path(find_spec("trl").origin).parent / "chat_templates" / file).read_text()


def tiny_tokenizer(family, size=0):
    """A token for each byte. Like the real one, Llama's adds a BOS token unless told not to.

    Made-up words, which no text is split into, bring it up to `size` tokens.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    spec = FAMILIES[family]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    added = len(spec["named"]) + len(spec["special"]) + len(spec["plain"])
    alphabet += [f"w{number}" for number in range(size - len(alphabet) - added)]
    bytewise = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens([*spec["named"].values(), *spec["special"]])
    bytewise.add_tokens(spec["plain"])
    if bos := spec["named"].get("bos_token"):
        bytewise.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, bytewise.token_to_id(bos))]
        )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, **spec["named"])
    tokenizer.chat_template = real_template(spec["template"])
    return tokenizer


def save_tiny_model(folder, family, model_type=None, **config):
    """`model_type` puts another architecture under the family's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    spec, tokenizer = FAMILIES[family], tiny_tokenizer(family)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.08,
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": None,
        "eos_token_id": tokenizer.convert_tokens_to_ids(spec["stops"]),
        **spec["config"],
        **config,
    }
    torch.manual_seed(0)
    model_type, loader = model_type or spec.get("type", family), AutoModelForCausalLM
    if "vision" in spec:  # as these families are published
        settings = {"text_config": settings, "vision_config": spec["vision"]}
        loader = AutoModelForImageTextToText
    model = loader.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():  # left at 0 and 1, biases and norms would hide code that ignores them
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


_VISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def save_tiny_vision_model(folder):
    """Qwen2.5-VL's architecture and processor."""
    import torch
    import transformers

    tokenizer = tiny_tokenizer("qwen2")
    tokens = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    text = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "initializer_range": 0.2}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 3, 3],
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=sizes | text,
        vision_config=sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, _VISION_TEMPLATE).save_pretrained(
        folder
    )
    return Path(folder)
