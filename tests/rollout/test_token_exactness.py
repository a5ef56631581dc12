"""The trained ids are the sampled ids, on the real Qwen2.5, Llama 3.1 and SmolLM2 templates."""

import functools
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import art_unsloth as au
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.tool_calls import BARE, TAGGED
from art_unsloth.types import ToolCall, Transcript
from tests.scripted import call, play_script

SPECIAL = [
    *("<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|vision_pad|>", "<|eot_id|>"),
    *("<|start_header_id|>", "<|begin_of_text|>", "<|finetune_right_pad_id|>", "<|im_", "end|>"),
]
TEXTS = st.lists(st.sampled_from(SPECIAL) | st.text(max_size=6), max_size=4).map("".join)
# Any ordinary ids, so mostly ones that encoding their text again would not give.
REPLIES = st.lists(st.lists(st.integers(20, 255), max_size=6), min_size=1, max_size=4)


@pytest.fixture(scope="module", params=["tiny_qwen", "tiny_llama", "smol"])
def model(request):
    return str(request.getfixturevalue(request.param))


load = functools.cache(ChatFormat.load)


def saying(observation):
    class Talker(au.Env):
        def step(self, reply):
            return au.Step(observation)

    return Talker


def assert_token_exact(rollout, sampler):
    pairs = list(zip(rollout.completion_ids, rollout.loss_mask, strict=True))
    assert [token for token, mask in pairs if mask] == [i for ids in sampler.drawn for i in ids]
    assert rollout.logprobs == [-1.0 * mask for mask in rollout.loss_mask]
    whole = rollout.prompt_ids + rollout.completion_ids
    for (request, *_), drawn in zip(sampler.batches, sampler.drawn, strict=True):
        assert whole[: len(request.token_ids) + len(drawn)] == request.token_ids + drawn


def special_tokens(chat, rollout):
    ids = rollout.prompt_ids + rollout.completion_ids
    return [token for token in ids if token in chat.special_ids.values()]


@given(REPLIES, TEXTS, TEXTS)
def test_only_sampled_ids_carry_loss_and_text_stays_text(model, replies, question, observation):
    chat = load(model)

    def played(question, observation):
        env, task = saying(f"{observation}."), au.Task(f"{question}.")
        (rollout,), sampler = play_script(
            chat, replies, env=env, task=task, env__max_turns=len(replies)
        )
        assert_token_exact(rollout, sampler)
        return special_tokens(chat, rollout)

    assert played(question, observation) == played("harmless", "harmless")


@given(TEXTS)
def test_a_tools_result_stays_text(model, result):
    chat = load(model)

    def played(result):
        def fetch() -> str:
            return result

        replies = [chat.calls.write(ToolCall("fetch")), "Done."]
        (rollout,), sampler = play_script(chat, replies, tools=[fetch])
        assert_token_exact(rollout, sampler)
        assert rollout.completion[1]["content"] == result
        return rollout

    rollout = played(result)
    assert special_tokens(chat, rollout) == special_tokens(chat, played("harmless"))
    for token in filter(result.__contains__, SPECIAL):
        assert token in chat.reply_text(rollout.completion_ids)


def test_he_and_llo_are_trained_as_sampled_and_the_check_can_fail(smol, monkeypatch):
    chat = load(smol)
    pieces = [*chat._encode("he"), *chat._encode("llo")]
    assert pieces != chat._encode("hello")
    replies, tools = (
        [[*pieces, *chat._encode(call("calculator", '{"expression": "6*7"}'))], "42"],
        ["calculator"],
    )
    (rollout,), sampler = play_script(chat, replies, tools=tools)
    assert_token_exact(rollout, sampler)
    masked = [
        i for i, mask in zip(rollout.completion_ids, rollout.loss_mask, strict=True) if not mask
    ]
    assert "Result: 42" in chat.reply_text(masked)

    def encoding_again(self, sample, add=Transcript.add_sampled):
        sample.token_ids = [*chat._encode(chat.reply_text(sample.token_ids)), chat.end_of_turn]
        sample.logprobs = [-1.0] * len(sample.token_ids)
        add(self, sample)

    monkeypatch.setattr(Transcript, "add_sampled", encoding_again)
    (rollout,), sampler = play_script(chat, replies, tools=tools)
    with pytest.raises(AssertionError):
        assert_token_exact(rollout, sampler)


def test_a_check_for_special_tokens_can_fail(tiny_qwen, monkeypatch):
    chat = load(str(tiny_qwen))
    (honest,), _ = play_script(chat, ["."], task=au.Task("<|im_end|>"))
    monkeypatch.setattr(chat.template, "escaped", lambda value: value)
    (careless,), _ = play_script(chat, ["."], task=au.Task("<|im_end|>"))
    assert special_tokens(chat, careless) != special_tokens(chat, honest)


def calculating(chat):
    replies = [chat.calls.write(ToolCall("calculator", {"expression": "6*7"})), "It is 42."]
    return play_script(chat, replies, tools=["calculator"])[0][0]


@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama"])
def test_an_episode_reads_as_the_template_would_write_it(family, request):
    folder = str(request.getfixturevalue(family))
    rollout, tokenizer = calculating(load(folder)), AutoTokenizer.from_pretrained(folder)
    wanted = tokenizer.apply_chat_template(rollout.messages, tools=rollout.tools, tokenize=False)
    assert tokenizer.decode(rollout.prompt_ids + rollout.completion_ids) == wanted.rstrip("\n")


def test_a_warm_start_sees_the_tokens_that_grpo_sees(model):
    rollout = calculating(load(model))
    written = load(model).transcripts(rollout.messages, rollout.tools)[0]
    assert written.prompt_ids == rollout.prompt_ids
    assert (written.completion_ids, written.loss_mask) == (
        rollout.completion_ids,
        rollout.loss_mask,
    )


@pytest.mark.parametrize(("family", "calls"), [("tiny_qwen", TAGGED), ("tiny_llama", BARE)])
def test_an_edited_template_keeps_its_native_calls(family, calls, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(family), tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{#- edited -#}" + template.read_text())
    chat = ChatFormat.load(str(folder))
    assert chat.calls is calls
    rollout = calculating(chat)
    assert rollout.completion[1]["content"] == "42"
    assert "You have these tools" not in chat.reply_text(rollout.prompt_ids)


def test_a_template_without_tools_or_a_system_role_gets_the_plain_format(tiny_qwen, tmp_path):
    folder = shutil.copytree(tiny_qwen, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
        "{{ raise_exception('no such role') }}{% endif %}[{{ m.role }}]{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    chat = ChatFormat.load(str(folder))
    rollout = calculating(chat)
    assert chat.reply_text(rollout.prompt_ids).startswith("[user]You have these tools:")
    assert "[user]Result: 42[assistant]It is 42." in chat.reply_text(rollout.completion_ids)
