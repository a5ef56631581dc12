"""Tiny random Qwen2 and Llama models, with the real chat templates and special tokens."""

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


def real_template(file):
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
    from transformers import AutoConfig, AutoModelForCausalLM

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
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type or family, **settings))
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
