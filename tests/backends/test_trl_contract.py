"""The private parts of TRL and Transformers that the trainer relies on, checked by running them.

test_gradients.py covers the rest. Its gradients are only right if TRL's loss takes our log-probs,
`tool_mask`, `num_items_in_batch`, `ref_per_token_logps` and `current_gradient_accumulation_steps`.
"""

import torch

from tests.plain_grpo import made_up_rollouts


def test_a_second_pass_is_compared_with_the_old_policy_and_the_reference(portable, tiny_qwen):
    config, backend = portable(
        tiny_qwen,
        grpo__beta=0.1,
        grpo__epsilon=0.001,
        grpo__learning_rate=0.01,
        grpo__warmup_steps=0,
        grpo__num_iterations=2,
        grpo__max_steps=2,
        grpo__save_steps=2,
    )
    trainer, groups = backend.make_trainer(config), [made_up_rollouts()]
    with trainer.running():
        first, second = trainer.update(groups), trainer.update(groups)
    for metric in ("clip_ratio/region_mean", "kl"):
        assert first[metric] < 1e-9 < second[metric]


def test_a_checkpoint_holds_the_optimizer_the_schedule_and_the_random_state(
    portable, tiny_qwen, tmp_path
):
    config, backend = portable(tiny_qwen)
    trainer, folder = backend.make_trainer(config), tmp_path / "checkpoint"
    with trainer.running():
        trainer.update([made_up_rollouts()])
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # as in float16 on a GPU
        trainer.save_checkpoint(folder)
    saved = {file.name for file in folder.iterdir()}
    assert saved >= {"optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"}
