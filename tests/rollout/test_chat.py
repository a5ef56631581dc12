import json
import shutil

import pytest
from transformers import AutoTokenizer

from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Héllo <b>&</b> {{ 2 + 2 }}\n"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "2 + 2?"},
]


@pytest.fixture(params=["tiny_qwen", "tiny_llama", "smol"])
def model(request):
    return str(request.getfixturevalue(request.param))


def edited(model, tmp_path, file, **changes):
    folder = shutil.copytree(model, tmp_path / "model", dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize("messages", [CONVERSATION, CONVERSATION[-1:]])
def test_prompts_get_the_ids_that_transformers_gives(model, messages):
    wanted = AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert ChatFormat.load(model).prompt_ids(messages) == wanted


def test_a_llama_prompt_has_exactly_one_bos(tiny_llama):
    chat = ChatFormat.load(str(tiny_llama))
    ids, bos = chat.prompt_ids(CONVERSATION), chat.special_ids["<|begin_of_text|>"]
    assert ids[0] == bos
    assert ids.count(bos) == 1


def test_a_base_model_stops_at_the_end_of_its_turn(tiny_qwen, tmp_path):
    base = edited(tiny_qwen, tmp_path, "tokenizer_config.json", eos_token="<|endoftext|>")
    (base / "generation_config.json").unlink()
    chat = ChatFormat.load(str(base))
    assert chat.end_of_turn == chat.special_ids["<|im_end|>"]
    assert chat.stop_ids == {chat.end_of_turn, chat.special_ids["<|endoftext|>"]}


@pytest.mark.parametrize(
    ("template", "words"), [(None, "no chat template"), ("{% if %}", "broken at line 1")]
)
def test_a_missing_or_broken_template_is_explained(tiny_qwen, tmp_path, template, words):
    folder = edited(tiny_qwen, tmp_path, "tokenizer_config.json", chat_template=template)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match=words):
        ChatFormat.load(str(folder))
