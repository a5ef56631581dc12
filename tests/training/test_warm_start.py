import json
import os
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.training.job.transcripts import read_conversations
from art_unsloth.training.job.workload import NO_OBJECTS
from art_unsloth.training.run import Run
from tests.runs_on_disk import letters, read_json, read_rows, short_run, step_rows

PAIRS = [{"prompt": f"Say {n}.", "completion": "abc abc"} for n in range(20)]
SFT = {"sft__learning_rate": 0.01, "sft__max_steps": 6, "sft__save_steps": 2}
CALLING = {
    "messages": [
        {"role": "user", "content": "6 * 7?"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "times", "arguments": '{"a": 6}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "42"},
        {"role": "assistant", "content": "It is 42."},
    ],
    "tools": [{"type": "function", "function": {"name": "times", "parameters": {}}}],
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def weights_in(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def warmed(tiny_qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    return au.sft(short_run(tiny_qwen, **SFT), transcripts=PAIRS, output_dir=folder)


def test_sft_is_measured_on_held_out_transcripts(warmed):
    evaluation = warmed.summary["eval"]
    assert (evaluation["metric"], evaluation["n"]) == ("logprob", 4)
    assert evaluation["after"] > evaluation["before"] + 1
    rows = [row for row in read_rows(warmed.folder / "metrics.jsonl") if "loss" in row]
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]


def test_kl_starts_at_0_from_an_sft_adapter_whose_rank_is_taken_over(warmed, tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, model__adapter=str(warmed.folder), grpo__beta=0.04, lora__r=8)
    au.train(config, rewards=[letters], output_dir=tmp_path)
    first, *_, last = step_rows(tmp_path)
    assert first["kl"] < 1e-6 < last["kl"]
    torch.testing.assert_close(weights_in(tmp_path / "start_adapter"), weights_in(warmed.adapter))
    assert au.load_config(tmp_path / "config.yaml").lora.r == 4


def test_an_adapter_made_elsewhere_behaves_the_same_here(tiny_qwen, tmp_path):
    def base():
        return AutoModelForCausalLM.from_pretrained(tiny_qwen, dtype=torch.float32)

    options = {"use_rslora": True, "layers_to_transform": [1], "init_lora_weights": False}
    theirs = get_peft_model(base(), LoraConfig(r=3, target_modules=["v_proj"], **options))
    theirs.save_pretrained(tmp_path / "theirs")
    config = short_run(tiny_qwen, model__adapter=str(tmp_path / "theirs"), grpo__learning_rate=0)
    ours = PeftModel.from_pretrained(base(), au.train(config, output_dir=tmp_path / "run").adapter)
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)

    get_peft_model(base(), LoraConfig(use_dora=True)).save_pretrained(tmp_path / "theirs")
    assert "use_dora" in str(au.check(config).problems[0])


def test_a_chain_reports_both_gains_and_resumes_inside_its_warm_start(
    tiny_qwen, tmp_path, monkeypatch
):
    source = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    config = short_run(tiny_qwen, sft__data=source, grpo__beta=0.04, **SFT)
    unbroken = au.train(config, rewards=[letters], output_dir=tmp_path / "unbroken")
    assert unbroken.summary["warm_start"]["after"] == unbroken.summary["eval"]["before"]
    assert step_rows(unbroken.folder)[0]["kl"] < 1e-6

    def interrupting(stage, step, metrics, record=Run.record):
        record(stage, step, metrics)
        if step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    folder = tmp_path / "broken"
    monkeypatch.setattr(Run, "record", interrupting)
    for options in ({"config": config, "output_dir": folder}, {"resume": folder}):
        with pytest.raises(KeyboardInterrupt):  # once in each stage
            au.train(rewards=[letters], **options)
    resumed = au.train(resume=folder, rewards=[letters])
    torch.testing.assert_close(weights_in(resumed.adapter), weights_in(unbroken.adapter))


def test_only_the_assistants_tokens_are_learned(tiny_qwen):
    job = au.check(short_run(tiny_qwen), transcripts=[CALLING]).require_job()
    (transcript,) = job.sft_data.training
    pairs = zip(transcript.completion_ids, transcript.loss_mask, strict=True)
    learned = job.chat.reply_text([token for token, mask in pairs if mask])
    assert learned == '<tool_call>\n{"name": "times", "arguments": {"a": 6}}\n</tool_call>It is 42.'
    assert '"name": "times"' in job.chat.reply_text(transcript.prompt_ids)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "No reply."},
        {"messages": [{"role": "assistant", "content": "No prompt."}]},
        {"messages": [CALLING["messages"][0], {"role": "assistant", "tool_calls": ["times"]}]},
        {**CALLING, "tools": "times"},
    ],
)
def test_a_broken_transcript_is_named_by_its_line(tiny_qwen, tmp_path, row):
    source = write_rows(tmp_path / "chat.jsonl", [CALLING, row])
    (problem,) = au.check(short_run(tiny_qwen, sft__data=source)).problems
    assert problem.key == "sft.data"
    assert "line 2" in problem.cause


def test_no_transcript_answers_an_evaluation_task(tiny_qwen):
    held = [au.Task("Say 3.", answer="3")]
    report = au.check(short_run(tiny_qwen), eval_tasks=held, transcripts=PAIRS)
    assert len(report.job.sft_data.training) == 19


def test_an_earlier_runs_best_rollouts_are_transcripts(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__max_completion_length=200, grpo__max_steps=2)
    au.train(config, rewards=[letters], output_dir=tmp_path)
    rows = read_rows(tmp_path / "rollouts.jsonl")
    for index, row in enumerate(rows):
        row |= {"total": float(index), "stop_reason": "done" if index < 15 else "token_limit"}
    write_rows(tmp_path / "rollouts.jsonl", rows)
    config = short_run(tiny_qwen, sft__data=str(tmp_path), sft__top_share=0.6)
    best = [each.messages for each in read_conversations(config, NO_OBJECTS)]
    assert best == [rows[i]["prompt"] + rows[i]["completion"] for i in (11, 7)]


@pytest.mark.parametrize("task", ["calculator", "sql"])
def test_demonstrations_can_be_written_out_and_trained_on(task, tiny_llama, tmp_path, capfd):
    main(["tasks", "--transcripts", "--set", f"data.train={task}", "--max-samples", "5"])
    (tmp_path / "chat.jsonl").write_text(capfd.readouterr().out)
    for row in read_rows(tmp_path / "chat.jsonl"):
        *_, result, answer = row["messages"]
        assert answer["content"] == f"Answer: {result['content'].splitlines()[-1]}"
    options = ["--preset", "smol-agent", "--model", str(tiny_llama), "--no-wandb"]
    own = ["--train-file", str(tmp_path / "chat.jsonl"), "--output-dir", str(tmp_path / "run")]
    main(["sft", *options, *own, "--max-steps", "1"])
    main(["--resume", str(tmp_path / "run"), "--max-steps", "2"])
    summary = read_json(tmp_path / "run" / "summary.json")
    assert (summary["kind"], summary["steps"], summary["eval"]["n"]) == ("sft", 2, 1)


@pytest.mark.parametrize(("opening", "kept"), [("Say {}.", 16), ("Say 0.", 20)])
def test_an_environments_own_openings_decide_what_is_held_out(tiny_qwen, opening, kept):
    class Asking(au.Env):
        def reset(self, task):
            return opening.format(task.seed)

    tasks = [au.Task([], "1", seed=n) for n in range(20)]
    job = au.check(short_run(tiny_qwen), tasks=tasks, env=Asking, transcripts=PAIRS).require_job()
    assert len(job.sft_data.training) == kept


def test_demonstrations_list_the_tools_that_grpo_will_list(tiny_qwen):
    def extra() -> int:
        return 1

    config = short_run(
        tiny_qwen, data__train="calculator", sft__data="calculator", sft__max_samples=1
    )
    job = au.check(config, tools=[extra]).require_job()
    assert job.sft_data.training[0].prompt_ids == job.check_prompt()
    config.data.train = "addition"
    assert "call calculator, which" in au.check(config).notes[0]


def test_parquet_padding_older_calls_and_greetings_are_read_as_meant(tiny_qwen, tmp_path):
    def row(**arguments):
        older = {"role": "assistant", "function_call": {"name": "f", "arguments": arguments}}
        greeting = {"role": "assistant", "content": "Hello."}
        return {"messages": [greeting, {"role": "user", "content": "?"}, older]}

    pq.write_table(pa.Table.from_pylist([row(a=1), row(b=2)]), tmp_path / "chat.parquet")
    config = short_run(tiny_qwen, sft__data=str(tmp_path / "chat.parquet"))
    job = au.check(config).require_job()
    learned = job.chat.reply_text(job.sft_data.training[0].completion_ids)
    assert learned == '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
