import pytest
from huggingface_hub import constants

from art_unsloth.errors import InputError, UnreachableError
from art_unsloth.model_files import find_model_file, read_model_json
from tests.hub_server import stand_in_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = dict.fromkeys(("config.json", "tokenizer_config.json"), '{"a": 1}')
        yield hub


@pytest.mark.parametrize(
    ("status", "headers", "said"),
    [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "login --force"),
        (401, {"X-Error-Message": "The token is expired"}, "login --force"),
        (401, {"X-Error-Code": "GatedRepo"}, "login --force"),
        (403, {"X-Error-Code": "GatedRepo"}, "Accept its licence"),
        (403, {"X-Error-Message": "Widen your token's scope"}, "Widen your token's scope"),
        (404, {"X-Error-Code": "RepoNotFound"}, "Check the spelling"),
    ],
)
def test_a_refusal_of_someone_who_sent_a_token(hub, status, headers, said):
    hub.refusal = status, headers
    with pytest.raises(InputError, match=said):
        find_model_file("me/model", "config.json")


def test_a_mirror_that_answers_a_bare_404_has_no_such_file(hub):
    hub.refusal = 404, {}
    assert find_model_file("me/model", "chat_template.jinja") is None


def test_offline_a_cached_model_is_whole_but_a_lone_config_is_not(hub, monkeypatch):
    for model in ("me/whole", "me/begun"):
        find_model_file(model, "config.json")
    find_model_file("me/whole", "tokenizer_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_model_json("me/whole", "config.json") == {"a": 1}
    assert find_model_file("me/whole", "chat_template.jinja") is None
    with pytest.raises(UnreachableError, match="Check the connection"):
        find_model_file("me/begun", "tokenizer_config.json")


def test_a_name_too_long_for_a_folder(hub):
    with pytest.raises(InputError, match="Check the spelling"):
        find_model_file("a" * 300, "config.json")
