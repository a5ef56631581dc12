"""Finding a reply's final answer, and comparing it with a reference.

What keeps this safe to train on: a reply is read as one guess without looking at the reference's
value, so no wording can earn credit for two different answers.
"""

from art_unsloth.rewards.answers.comparing import Kind, compare
from art_unsloth.rewards.answers.finding import FinalAnswer, final_answer
from art_unsloth.rewards.answers.structured import whole_object

__all__ = ["FinalAnswer", "Kind", "compare", "final_answer", "whole_object"]
