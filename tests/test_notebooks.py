"""Arriving from a notebook: TRL's settings, the guide, and the Colab notebook."""

import re
import tomllib

import nbformat
import pytest
from datasets import Dataset
from nbclient import NotebookClient
from trl import GRPOConfig

import art_unsloth as au
from art_unsloth.cli.output import describe_result
from tests.conftest import ROOT
from tests.runs_on_disk import read_json, short_run, step_rows

GUIDE = (ROOT / "docs" / "from-a-notebook.md").read_text()
BEFORE = eval(re.search(r"settings = (dict\(.*?\n\))", GUIDE, re.S)[1])


def has_digit(completions):
    return [float(any(map(str.isdigit, reply["content"]))) for (reply,) in completions]


def is_right(completions, answer):
    return [2.0 * (reply["content"] == a) for (reply,), a in zip(completions, answer, strict=True)]


def test_the_guides_settings_load_as_they_are(caplog):
    config = au.load_config({"grpo": BEFORE})
    assert (config.grpo.adam_beta2, config.grpo.rollouts_per_step) == (0.99, 6)
    assert config.wandb.mode == "disabled" and "--output-dir" in caplog.text


def test_they_train_and_each_rewards_gain_is_reported(tiny_qwen, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}], "answer": "1"} for n in range(20)]
    small = {"model.load_in_4bit": False, "eval.retention": False, "eval.max_completion_length": 4}
    small |= {"grpo.max_completion_length": 4, "grpo.num_train_epochs": 0.25, "grpo.rescue": "off"}
    config = au.load_config({"grpo": BEFORE}, small | {"grpo.optim": "auto"}, model=str(tiny_qwen))
    objects = {"tasks": Dataset.from_list(rows), "rewards": [has_digit, is_right]}
    assert "has_digit" in {x for each in au.audit(config, **objects).findings for x in each.rewards}
    result = au.train(config, **objects, output_dir=tmp_path)
    rates = [row["learning_rate"] for row in step_rows(tmp_path)]
    assert len(rates) == 4 and rates[:2] == [0, 5e-6]  # 16 tasks, and one step of warm-up
    assert [*result.summary["rewards"]] == ["has_digit", "is_right"]
    assert "  is_right on 4 held-out tasks" in describe_result(result)
    assert au.train(resume=tmp_path, **objects).summary["steps"] == 4


def test_a_grpo_config_brings_trls_defaults():
    given = {"loss_type": "cispo", "top_k": -1, "min_p": 0.1, "warmup_steps": 0.1, "use_cpu": True}
    config = au.load_config(GRPOConfig("out", run_name="mine", scale_rewards=False, **given))
    grpo = config.grpo
    assert (grpo.loss_type, grpo.top_k, grpo.min_p, grpo.warmup_ratio) == ("cispo", 0, 0.1, 0.1)
    assert (grpo.max_steps, grpo.num_train_epochs, grpo.learning_rate) == (-1, 3, 1e-6)
    assert (grpo.scale_rewards, config.wandb.name, config.model.sampler) == ("none", "mine", "auto")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"reward_weights": [1.0, 2.0]}, "weight=0.5"),
        ({"repetition_penalty": 1.1}, "learn wrongly"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "clip every token"),
        ({"neftune_noise_alpha": 5}, "No noise"),
        ({"chat_template_kwargs": {"enable_thinking": True, "effort": "low"}}, "Only enable_th"),
        ({"loss_type": "sapo"}, "cispo"),
    ],
)
def test_what_would_change_the_result_is_refused(given, said):
    for source in ({"grpo": given}, GRPOConfig("out", use_cpu=True, **given)):
        with pytest.raises(au.InputError, match=said):
            au.load_config(source)


def test_what_is_left_out_is_named(caplog):
    given = {"report_to": "tensorboard", "eval_accumulation_steps": 4, "top_k": None, "min_p": None}
    au.load_config({"grpo": given | {"use_bias_correction_kl": False}})
    assert "tensorboard" in caplog.text and "eval_accumulation_steps is not used" in caplog.text


def test_the_length_that_is_given_later_counts(tiny_qwen):
    def steps(config):
        return au.check(config).require_job().steps

    by_epochs = au.load_config(short_run(tiny_qwen), {"grpo.num_train_epochs": 3})
    assert steps(by_epochs) == 3 * len(au.check(by_epochs).job.tasks) // 2
    assert steps(au.load_config(by_epochs, {"grpo.max_steps": 7})) == 7
    assert steps(au.load_config(by_epochs, test_mode=True)) == 2


def test_the_package_names_its_licence():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["license"] == "Apache-2.0"
    assert "Version 2.0" in (ROOT / project["license-files"][0]).read_text()


@pytest.mark.slow
def test_the_colab_notebook_runs_with_the_small_model(smol, tmp_path):
    (tmp_path / "art-unsloth").symlink_to(ROOT)
    small = ["eval.size=2", "eval.retention=false", "eval.max_completion_length=4"]
    small += ["grpo.max_completion_length=4", "grpo.per_device_train_batch_size=4"]
    options = " ".join(f"--set {each}" for each in small)
    options += f" --model {smol} --max-steps 1 --no-wandb --set grpo.rescue=off"
    options += " --set model.load_in_4bit=false"  # which is slow on a CPU, and has its own test
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", 4)
    notebook.cells[1].source += f"\nOPTIONS += ' {options}'\nRUN = '{tmp_path / 'run'}'"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(x.get("text", "") for cell in notebook.cells for x in cell.get("outputs", ()))
    assert "No problems found" in printed and (tmp_path / "run" / "model.gguf").exists(), printed
    assert read_json(tmp_path / "run" / "summary.json")["eval"]["n"] == 2
