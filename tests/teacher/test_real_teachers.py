"""Real llama.cpp and real weights. Models this small test the plumbing, and not the judgement."""

import ctypes
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress

import gymnasium
import numpy as np
import psutil
import pytest

import art_unsloth as au
from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper
from tests.llama_cpp import write_gguf
from tests.tiny_models import save_tiny_vision_model

pytestmark = pytest.mark.slow
ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


@pytest.fixture(autouse=True)
def started():
    """The commands of the live processes that this test has started, however far down."""
    prctl, earlier = ctypes.CDLL(None).prctl, set(psutil.Process().children(recursive=True))
    prctl(ADOPT_ORPHANS, 1)

    def commands():
        found = []
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return [each for each in found if each and "multiprocessing.resource_tracker" not in each]

    yield commands
    deadline = time.monotonic() + 10
    while commands() and time.monotonic() < deadline:
        time.sleep(0.1)
    prctl(ADOPT_ORPHANS, 0)
    assert not commands()


@pytest.fixture(scope="module")
def gguf(smol, tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on PATH")
    return str(write_gguf(smol, tmp_path_factory.mktemp("gguf") / "smol.gguf"))


def taught(render_mode=None, **fields):
    game = gymnasium.make("ArtUnsloth/Tetris-v0", actions="experts", render_mode=render_mode)
    return LLMRewardWrapper(game, LLMRewardConfig(True, call_every=1, n_threads=1, **fields))


def require_opinions(game, count=2):
    game.reset(seed=0)
    for _ in range(count):
        _, reward, _, _, info = game.step(1)
        assert info["llm_next_action"] in range(4) and reward == pytest.approx(
            0.2 * info["llm_score"]
        )
    assert game.counts["questions"] == count and not game.counts["failures"]


def servers(started):
    return sum("llama-server" in command for command in started())


def test_llama_server_answers_and_stops_with_its_last_wrapper(gguf, started):
    first, second = taught(model_path=gguf), taught(model_path=gguf)
    require_opinions(first)
    first.close()
    first.close()
    assert servers(started) == 1
    require_opinions(second)
    second.close()
    assert not started()


def test_a_server_that_died_is_started_again(gguf):
    with closing(taught(model_path=gguf)) as game:
        require_opinions(game, 1)
        (server,) = (p for p in psutil.Process().children(True) if is_live_server(p))
        server.kill()
        while is_live_server(server):
            time.sleep(0.01)
        time.sleep(0.5)  # its threads end after it does
        assert game.step(0)[4]["llm_next_action"] in range(4)


def is_live_server(process):
    return process.name() == "llama-server" and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_vector_environments_workers_share_one_server(gguf, started, context):
    with closing(
        gymnasium.vector.AsyncVectorEnv([lambda: taught(model_path=gguf)] * 2, context=context)
    ) as games:
        games.reset(seed=0)
        assert (games.step(np.array([0, 1]))[4]["llm_next_action"] >= 0).all()
        assert servers(started) == 1


@pytest.mark.parametrize("ending", ["pass", "import os; os.kill(os.getpid(), 9)"])
def test_the_server_ends_with_a_program_that_never_closes_it(gguf, ending):
    code = (
        "from tests.teacher.test_real_teachers import *\n"
        f"require_opinions(game := taught(model_path={gguf!r}), 1)\n"
        f"print('asked', flush=True)\n{ending}"
    )
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE).stdout == b"asked\n"


def test_the_server_outlives_the_program_that_started_it_while_another_uses_it(gguf):
    code = (
        "from tests.teacher.test_real_teachers import *\n"
        f"require_opinions(game := taught(model_path={gguf!r}), 1)\n"
        "print('asked', flush=True)\ninput()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        assert first.stdout.readline() == b"asked\n"
        (server,) = filter(is_live_server, psutil.Process(first.pid).children(True))
        require_opinions(game := taught(model_path=gguf), 1)
        first.kill()
    with closing(game):
        assert game.step(0)[4]["llm_next_action"] in range(4) and is_live_server(server)


def test_a_file_that_is_no_model_says_so(gguf, tmp_path):
    (broken := tmp_path / "broken.gguf").write_text("<html>")
    with (
        closing(taught(model_path=broken)) as game,
        pytest.raises(au.InputError, match="did not start"),
    ):
        require_opinions(game)


def test_smolvlm_is_shown_the_games_own_frame(started):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    with closing(taught("rgb_array", backend="qwen2_5_vl", vlm_model_dir=model)) as game:
        require_opinions(game, 1)
    assert not started()


@pytest.fixture(scope="module")
def tiny_vlm(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("tiny-vlm"))


def test_a_tiny_qwen_is_shown_the_drawn_grid(tiny_vlm):
    with closing(taught(backend="qwen2_5_vl", vlm_model_dir=tiny_vlm, temperature=0.7)) as game:
        require_opinions(game)


def test_the_picture_reaches_the_model_and_its_cache_changes_nothing(tiny_vlm):
    import torch

    from art_unsloth.games.description import GameDescription
    from art_unsloth.rewards.local_model import VisionJsonWriter
    from art_unsloth.teacher.wrapper import question

    chat, words = (
        VisionJsonWriter(str(tiny_vlm), "cpu", "float32"),
        GameDescription("Win.", {}, str),
    )

    @torch.no_grad()
    def logits(shade, *pieces):
        prompt, chat._images = chat._read(
            question(words, "", 0, {}, np.full((60, 90, 3), shade, np.uint8))
        )
        chat._cache, chat._unread, chat._count = None, prompt, 0
        for piece in pieces:
            chat._unread += piece
            last = chat._next_logits()
        return last

    torch.testing.assert_close(logits(0, [1], [2, 3]), logits(0, [1, 2, 3]), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(0, [1]), logits(255, [1]), atol=1e-4)
