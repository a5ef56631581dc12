"""How a model is evaluated: as a careful user would run it, and not as training samples it."""

from art_unsloth.config import Config
from art_unsloth.model_files import read_model_json
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Decoding

_LEAST_ROOM, _MOST_ADDED = 512, 2048  # tokens


def evaluation_length(config: Config) -> int:
    """An untrained model takes longer to get to its answer than the training cap allows."""
    cap = config.grpo.max_completion_length
    return config.eval.max_completion_length or max(_LEAST_ROOM, cap + min(2 * cap, _MOST_ADDED))


def choose_decoding(config: Config, chat: ChatFormat, length: int) -> Decoding:
    grpo, asked = config.grpo, config.eval.temperature
    if asked:
        return Decoding(asked, grpo.top_p, grpo.top_k, max_completion_length=length)
    # Greedy decoding sends models that think into endless loops, and their publishers (Qwen3,
    # QwQ, DeepSeek-R1) warn of it. Other models' settings, such as Qwen2.5's, are only a taste.
    if asked is None and chat.thinks:
        own = read_model_json(config.model.source, "generation_config.json")
        if own.get("do_sample") and (temperature := own.get("temperature", 1.0)):
            top_p, top_k = own.get("top_p") or 1.0, max(0, own.get("top_k") or 0)
            return Decoding(temperature, top_p, top_k, max_completion_length=length)
    return Decoding(0.0, max_completion_length=length)
