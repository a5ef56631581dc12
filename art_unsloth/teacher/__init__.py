"""A language or vision model's opinion, added to any Gymnasium environment's reward."""

from art_unsloth.teacher.config import LLMRewardConfig
from art_unsloth.teacher.wrapper import LLMRewardWrapper

__all__ = ["LLMRewardConfig", "LLMRewardWrapper"]
