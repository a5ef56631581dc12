"""The Modelfile. benchmarks/ollama_prompts.py tries it in Ollama itself."""

import re

import art_unsloth as au
from tests.deploy.export_runs import write_run

AWKWARD = 'Quote """ and {{ .Prompt }} as they are.\n"""\nPARAMETER seed 1\n\\n\u00a0{'


def test_the_modelfile_holds_the_template_the_system_prompt_and_the_stops(tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen, system="Be brief.")
    text = (au.export(run, "ollama", tmp_path / "out").path / "Modelfile").read_text()
    assert text.startswith('FROM "./model.gguf"\nTEMPLATE """')
    assert "<|im_start|>system\n{{ $.System }}<|im_end|>\n<|im_start|>user\n" in text
    assert '\nSYSTEM """Be brief."""\n' in text
    assert re.findall('PARAMETER stop "+(.*?)"', text) == ["<|im_end|>", "<|endoftext|>"]
    au.export(run, "ollama", tmp_path / "one" / "my.gguf")
    assert {file.name for file in (tmp_path / "one").iterdir()} == {"Modelfile", "my.gguf", "my.md"}


def test_a_system_prompt_stays_text(tiny_qwen, tmp_path):
    system = AWKWARD + "\n```\n# Heading"
    done = au.export(
        write_run(tmp_path / "run", tiny_qwen, system=system), "ollama", tmp_path / "out"
    )
    outside_quotes = "".join((done.path / "Modelfile").read_text().split('"""')[::2])
    assert "seed" not in outside_quotes
    assert f"\n````text\n{system}\n````\n" in done.card.read_text()
