"""Run folders with a random adapter, and the same models as stock libraries run them."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from art_unsloth.config.yaml_text import to_yaml
from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder
from tests.runs_on_disk import short_run

GAIN = {"metric": "correctness", "n": 128, "before": 0.25, "after": 0.75, "interval": [0.4, 0.6]}
IDS = torch.arange(40, 120)[None]


def write_run(path, model, strength=0.03, system=None, **changes):
    """`strength` is the spread of the adapter's B matrices."""
    config = short_run(model, data__system_prompt=system, **changes)
    folder = RunFolder(path)
    folder.evaluations.mkdir(parents=True)
    folder.config.write_text(to_yaml(config))
    folder.record(kind="grpo", dtype="torch.float32")
    torch.manual_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", **config.lora.model_dump())
    trained = get_peft_model(load(model), lora)
    for name, weight in trained.named_parameters():
        if "lora_B" in name:
            weight.data.normal_().mul_(strength)
    trained.save_pretrained(folder.adapter, save_embedding_layers=False)
    (folder.adapter / "step.json").write_text('{"step": 4}')
    opening = [{"role": "system", "content": system}] if system else []
    rows = [
        {
            "prompt": [*opening, {"role": "user", "content": f"What is {n} + 2?"}],
            "completion": [{"role": "assistant", "content": f"It is {n + 2}, as far as I know."}],
        }
        for n in range(3)
    ]
    files.write_json(folder.evaluation(4), rows)
    files.write_json(folder.summary, {"steps": 4, "eval": GAIN})
    return path


def load(model, adapter=None, in_4bit=False):
    options = {"dtype": torch.float32}
    if in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    loaded = AutoModelForCausalLM.from_pretrained(model, device_map={"": "cpu"}, **options)
    for module in loaded.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bfloat16
    return PeftModel.from_pretrained(loaded, adapter) if adapter else loaded


@torch.no_grad()
def gap(one, other):
    return (one(IDS).logits - other(IDS).logits).abs().max().item()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
