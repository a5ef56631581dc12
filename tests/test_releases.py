"""What earlier releases promised. The files under releases/ are never edited."""

import inspect
import shutil
from typing import Literal, get_args, get_origin

import gymnasium
import pytest

import art_unsloth as au
from art_unsloth import teacher
from art_unsloth.cli import commands
from art_unsloth.config.loading import preset_names
from art_unsloth.config.schema import SECTIONS
from art_unsloth.dashboard.runs import read_run
from art_unsloth.deploy.exports import Exported
from art_unsloth.envs.building import BUILT_IN_ENVS, BUILT_IN_TOOLS
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.preflight.checking import Report
from art_unsloth.rewards.building import BUILT_IN
from art_unsloth.runs.folder import FORMAT_VERSION, RunFolder
from art_unsloth.training.run import RunResult
from tests.conftest import ROOT
from tests.runs_on_disk import read_json, read_rows, step_rows

RELEASES = sorted((ROOT / "tests" / "releases").iterdir())
INTERNAL_MEMBERS = {"add_observed", "add_sampled", "beginning", "facts", "job", "require_job"}
INTERNAL_OPTIONS = {"get_judge", "max_steps", "sandbox", "tasks"}  # the run fills these in


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in choices(part)]


def public_names():
    """Everything that a user's program or preset can spell, one a line."""
    for module in (au, teacher):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            if not name.endswith("Error") and name != "Config":
                for parameter in inspect.signature(getattr(module, name)).parameters:
                    yield f"{module.__name__}.{name}({parameter})"
    for owner in (au.Task, au.Rollout, au.Env, RunResult, Report, Exported):
        members = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())} - INTERNAL_MEMBERS
        yield from (f"member {owner.__name__}.{m}" for m in members if not m.startswith("_"))
    for name, build in BUILT_IN.items():
        options = inspect.signature(build).parameters.keys() - INTERNAL_OPTIONS
        yield from (f"reward {name} {option}" for option in options)
    for name, command in commands.commands.items():
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts)
    yield from (f"key {key}" for key in au.Config.model_fields)
    for name, section in SECTIONS.items():
        for key, field in section.model_fields.items():
            yield f"key {name}.{key}"
            yield from (f"key {name}.{key}={choice}" for choice in choices(field.annotation))
    for kind, names in {
        "preset": preset_names(),
        "task": BUILT_IN_TASKS,
        "reward": BUILT_IN,
        "env": BUILT_IN_ENVS,
        "tool": BUILT_IN_TOOLS,
        "game": [name for name in gymnasium.registry if name.startswith("ArtUnsloth/")],
    }.items():
        yield from (f"{kind} {name}" for name in names)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """A copy, as if the run had been made where the copy is."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    for file in (folder / "run" / "config.yaml", folder / "run" / "run.json"):
        file.write_text(file.read_text().replace("/project/", f"{folder}/"))
    return folder


def test_there_is_a_sample_of_the_current_format():
    assert RELEASES[-1].name == f"format-{FORMAT_VERSION}"


def test_no_public_name_is_gone(release):
    assert set((release / "names.txt").read_text().splitlines()) - set(public_names()) == set()


def test_its_preset_means_what_it_meant(release):
    def stated(config):
        """A run keeps the earlier behaviour of these two, and a preset gets the better one."""
        newer = {"model": {"tool_format"}, "grpo": {"vllm_importance_sampling_correction"}}
        return config.model_dump(exclude={"name": True, **newer})

    stored = au.load_config(release / "run" / "config.yaml")
    assert stated(au.load_config(release / "preset.yaml")) == stated(stored)


def test_its_run_is_listed_evaluated_exported_and_resumed(release, tmp_path):
    run = release / "run"
    summary = read_json(run / "summary.json")
    assert read_run(run).status == "finished"
    as_it_was = {"eval.temperature": 1, "eval.max_completion_length": 8}  # format 1 sampled
    overrides = {} if "decoding" in summary["eval"] else as_it_was
    measured = au.evaluate(run, samples=1, overrides=overrides)["eval"]
    assert measured["after"] == pytest.approx(summary["eval"]["after"])
    assert au.export(run, "merged", tmp_path / "out", checkpoint="best").check.survived > 0.9
    held_out = [row["prompt"] for row in read_json(run / "evaluations" / "step-0.json")]
    for steps in (3, 4):  # the first resume brings the folder to the current format
        au.train(au.load_config(run / "config.yaml", {"grpo.max_steps": steps}), resume=run)
        evaluated = read_json(run / "evaluations" / f"step-{steps}.json")
        assert [row["prompt"] for row in evaluated] == held_out
    assert [row["step"] for row in step_rows(run)] == [1, 2, 3, 4]
    assert not any(row["prompt"] in held_out for row in read_rows(run / "rollouts.jsonl"))


def test_a_run_of_a_newer_format_is_refused(release):
    RunFolder(release / "run").record(format_version=FORMAT_VERSION + 1)
    with pytest.raises(au.InputError, match="Upgrade art-unsloth"):
        au.train(resume=release / "run")
    starting = au.load_config(release / "run/config.yaml", {"model.adapter": str(release / "run")})
    assert "Upgrade art-unsloth." in [problem.fix for problem in au.check(starting).problems]


@pytest.mark.parametrize("release", RELEASES[:1], indirect=True)
def test_a_run_of_format_1_is_evaluated_fairly_and_sends_its_default_key_to_no_stranger(release):
    assert au.evaluate(release / "run")["eval"]["decoding"]["temperature"] == 0
    assert au.load_config(release / "run" / "config.yaml").judge.api_key_env is None
