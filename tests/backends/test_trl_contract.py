"""The private names of TRL and Transformers that the trainer leans on."""

import inspect

import pytest
from trl import GRPOTrainer


@pytest.mark.parametrize(
    "method", ["_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"]
)
def test_a_checkpoints_parts_are_saved_into_a_folder(method):
    assert list(inspect.signature(getattr(GRPOTrainer, method)).parameters)[1:] == ["output_dir"]


@pytest.mark.parametrize(
    "name",
    [
        "self._get_per_token_logps_and_entropies(",
        "self.current_gradient_accumulation_steps",
        "self._metrics[",
        *('"tool_mask"', '"num_items_in_batch"', '"old_per_token_logps"', '"ref_per_token_logps"'),
    ],
)
def test_the_loss_reads_what_the_trainer_hands_it(name):
    assert name in inspect.getsource(GRPOTrainer._compute_loss)
