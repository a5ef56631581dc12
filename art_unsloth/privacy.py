"""TRL, Unsloth, vLLM, W&B, `datasets` and the hub client each report usage unless told not to."""

import os

_OPT_OUTS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # also covers TRL
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # or `datasets` reports each load, even of a local folder
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def switch_off_telemetry() -> None:
    """The libraries read these as they are imported, so this has to come first."""
    for name, value in _OPT_OUTS.items():
        os.environ.setdefault(name, value)
