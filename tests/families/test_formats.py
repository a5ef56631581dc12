"""Each family speaks its own format. The oracles are `renderers` and Transformers' own template."""

import shutil

import pytest
import renderers
from transformers import AutoTokenizer

import art_unsloth as au
from art_unsloth.cli.output import describe_report
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import ToolCall
from tests.agents.playing import trained_ids
from tests.families.replies import REPLIES, THINKERS, lookup, thinking_of
from tests.runs_on_disk import short_run
from tests.scripted import play_script
from tests.tiny_models import real_template

CALL = ToolCall("lookup", {"code": "007", "count": 2}, "call_1_1")
ORACLES = {
    "qwen3": renderers.Qwen3RendererConfig(),
    "qwen3_5": renderers.Qwen35RendererConfig(enable_thinking=True),
    "gemma4": renderers.Gemma4RendererConfig(enable_thinking=True),
}


def played(tiny, family, replies=None, **options):
    chat = ChatFormat.load(str(tiny(family)), thinking_of(family))
    (rollout,), sampler = play_script(chat, replies or REPLIES[family], tools=[lookup], **options)
    return chat, rollout, sampler


def as_a_client_sends_it(family):
    reply = {"role": "assistant", "content": "", "tool_calls": [CALL.as_dict()]}
    if family in THINKERS:
        reply["thinking" if family == "gpt_oss" else "reasoning_content"] = "Look."
    return [{"role": "user", "content": "Go."}, reply, CALL.answered("'007' times 2")]


@pytest.mark.parametrize("family", REPLIES)
def test_a_call_is_run_and_only_the_sampled_ids_are_trained(tiny, family):
    _, rollout, sampler = played(tiny, family)
    assert rollout.tool_calls == [CALL] and rollout.completion[1]["content"] == "'007' times 2"
    assert rollout.text.startswith("<think>") == (family in THINKERS)
    assert rollout.text.rpartition("</think>")[2].strip() == "Bond."
    assert trained_ids(rollout) == [token for ids in sampler.drawn for token in ids]


@pytest.mark.parametrize("family", ORACLES)
def test_the_ids_and_the_calls_are_the_oracles(tiny, family):
    _, rollout, sampler = played(tiny, family)
    oracle = renderers.create_renderer(AutoTokenizer.from_pretrained(tiny(family)), ORACLES[family])
    first, second = (batch[0].token_ids for batch in sampler.batches)
    talk, options = as_a_client_sends_it(family), {"tools": rollout.tools}
    assert first == oracle.render_ids(talk[:1], add_generation_prompt=True, **options)
    assert second == oracle.render_ids(talk, add_generation_prompt=True, **options)
    parsed = oracle.parse_response(sampler.drawn[0], prompt_ids=first, **options)
    assert [(x.name, x.arguments) for x in parsed.tool_calls] == [(CALL.name, CALL.arguments)]


@pytest.mark.parametrize("family", [x for x in REPLIES if x != "gemma3"])
def test_the_second_prompt_is_what_the_template_writes(tiny, family):
    _, rollout, sampler = played(tiny, family)
    tokenizer, talk = AutoTokenizer.from_pretrained(tiny(family)), as_a_client_sends_it(family)
    if family == "smollm3":  # its template takes a call as text
        talk[1] = {"role": "assistant", "content": REPLIES[family][0].partition("\n\n")[2]}
    wanted = tokenizer.apply_chat_template(
        talk, rollout.tools, tokenize=False, add_generation_prompt=True, enable_thinking=True
    )
    assert tokenizer.decode(sampler.batches[1][0].token_ids) == wanted


@pytest.mark.parametrize("family", REPLIES)
def test_sft_learns_the_ids_that_the_model_would_sample(tiny, family):
    chat, rollout, _ = played(tiny, family)

    def shown(segments):
        return [(chat.text_of(x.prompt_ids + x.completion_ids), x.loss_mask) for x in segments]

    assert shown(chat.transcripts(rollout.messages, rollout.tools)) == shown(rollout.segments)


@pytest.mark.parametrize(
    ("family", "broken"),
    [
        ("qwen3_5", "</think><tool_call>lookup(1)</tool_call>"),
        ("qwen3_5", "</think><tool_call><function=lookup><parameter=code>1</function></tool_call>"),
        ("qwen3_5", "</think><tool_call><function=lookup></function></tool_call><tool_call>?"),
        ("gemma4", "<|tool_call>call:lookup{code:}<tool_call|><|tool_response>"),
        ("gpt_oss", " to=functions.lookup<|channel|>commentary json<|message|>{code}<|call|>"),
    ],
)
def test_the_model_is_told_of_a_call_that_cannot_be_read(tiny, family, broken):
    chat, rollout, sampler = played(tiny, family, [broken, REPLIES[family][1]])
    assert rollout.tool_errors == ["malformed"] and rollout.stop_reason == "done"
    assert "not in the format" in chat.text_of(sampler.batches[1][0].token_ids)


def test_gpt_oss_may_name_its_channel_first(tiny):
    calling = "<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>"
    replies = [calling + '{"code":"007","count":2}<|call|>', REPLIES["gpt_oss"][1]]
    assert played(tiny, "gpt_oss", replies)[1].tool_calls == [CALL]


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3", "own format, JSON between"),
        ("smollm3", "own format, JSON between"),
        ("qwen3_5", "own format, Qwen3.5's XML"),
        ("llama3_2", "own format, bare JSON"),
        ("gemma3", "a generic format"),
        ("gemma4", "own format, Gemma 4's"),
        ("gpt_oss", "own format, gpt-oss's"),
    ],
)
def test_check_names_the_format_and_what_cannot_be_exported(tiny, family, said):
    report = au.check(short_run(tiny(family), model__load_in_4bit=True))
    text = describe_report(report)
    assert report.ok and said in text and "Memory on the torch backend: fits" in text
    assert (f"do not cover {family}" in text) == (family in ("qwen3_5", "gemma3", "gemma4"))
    assert report.job.config.model.load_in_4bit == (family != "qwen3_5")


@pytest.mark.parametrize("template", ["glm4moe.jinja", "deepseekv3.jinja"])
def test_tools_in_an_unknown_format_are_a_problem(tiny_qwen, tmp_path, template):
    folder = shutil.copytree(tiny_qwen, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real_template(template))
    (problem,) = au.check(short_run(folder), tools=[lookup]).problems
    assert "not known here" in problem.cause
    assert au.check(short_run(folder)).ok
    assert au.check(short_run(folder, model__tool_format="generic"), tools=[lookup]).ok


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss"])
def test_arguments_are_read_as_they_were_written(tiny, family):
    calls = ChatFormat.load(str(tiny(family))).calls
    kinds = {"code": "string", "number": "string", "on": "boolean", "more": "object"}
    schema = {"properties": {key: {"type": kind} for key, kind in kinds.items()}}
    tools = {"a-b": {"function": {"name": "a-b", "parameters": schema}}}
    given = {"code": "    return x\n", "number": "42", "on": True, "more": {"a": [1]}, "any": 2}
    assert calls.read(calls.write(ToolCall("a-b", given)), tools) == ("", [ToolCall("a-b", given)])
