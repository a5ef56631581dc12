"""What each family writes, spelled out here so that no test takes it from the code under test."""

from tests.scripted import call

_CALL = call("lookup", '{"code": "007", "count": 2}')
_XML = (
    "<tool_call>\n<function=lookup>\n<parameter=code>\n007\n</parameter>\n"
    "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>"
)
_THINKING = [f"<think>\nLook.\n</think>\n\n{_CALL}", "<think>\nFound.\n</think>\n\nBond."]
_ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
# A call and then an answer. A reply that shows no stop token ends with the usual one.
REPLIES = {
    "qwen3": _THINKING,
    "smollm3": _THINKING,
    "qwen3_5": [f"Look.\n</think>\n\n{_XML}", "Found.\n</think>\n\nBond."],
    "llama3_2": ['{"name": "lookup", "parameters": {"code": "007", "count": 2}}', "Bond."],
    "gemma3": [_CALL, "Bond."],
    "gemma4": [
        '<|channel>thought\nLook.\n<channel|><|tool_call>call:lookup{code:<|"|>007<|"|>,count:2}'
        "<tool_call|><|tool_response>",
        "Found.\n<channel|>Bond.",
    ],
    "gpt_oss": [
        _ANALYSIS.format("Look.") + " to=functions.lookup<|channel|>commentary json<|message|>"
        '{"code": "007", "count": 2}<|call|>',
        _ANALYSIS.format("Found.") + "<|channel|>final<|message|>Bond.",
    ],
}
THINKERS = ["qwen3", "smollm3", "qwen3_5", "gemma4", "gpt_oss"]


def lookup(code: str, count: int) -> str:
    """Finds an agent.

    Args:
        code: The agent's code.
        count: How many to find.
    """
    return f"{code!r} times {count!r}"


def thinking_of(family):
    return True if family in THINKERS else "auto"


def sampled(chat, text):
    ids = chat._encode(text)
    return ids if ids[-1] in chat.stop_ids else [*ids, chat.end_of_turn]
