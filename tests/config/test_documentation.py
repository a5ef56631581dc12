"""`python -m tests.config.test_documentation` prints the table for docs/presets.md."""

import json
import re
from pathlib import Path

from art_unsloth import load_config
from art_unsloth.config.loading import preset_names
from art_unsloth.config.schema import SECTIONS, Config, RewardSettings
from art_unsloth.config.training_schema import TeacherSettings

PAGE = Path(__file__).parents[2] / "docs" / "presets.md"


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        if section is Config and name in SECTIONS:
            yield from rows(SECTIONS[name], f"{name}.")
            continue
        default = "" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
        choices = re.findall(r"'(\w+)'", str(field.annotation))
        listed = f" One of {', '.join(choices)}." if len(choices) > 1 else ""
        yield f"| `{prefix}{name}` | {default} | {field.description}{listed} |"
        if name == "rewards":
            yield from rows(RewardSettings, "rewards.N.")
        if name == "teacher":
            yield from rows(TeacherSettings, "sft.teacher.")


def table():
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows(Config), ""])


def test_the_table_of_keys_is_the_schema():
    assert PAGE.read_text().partition("## Every key\n\n")[2] == table()


def test_every_preset_is_listed_with_its_model_and_tasks():
    for name in preset_names():
        config = load_config(name)
        tasks = config.benchmark.name or config.data.train
        assert f"| `{name}` | {config.model.name} | `{tasks}` |" in PAGE.read_text()


def test_the_example_loads(write):
    example = re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.S)[1]
    assert load_config(write("mine.yaml", example)).lora.r == 8


if __name__ == "__main__":
    print(table(), end="")
