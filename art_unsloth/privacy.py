"""Turns off the usage reports that TRL, Unsloth, vLLM, W&B, `datasets` and the hub client send."""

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
    """Call this before importing those libraries, because they read the variables on import."""
    for name, value in _OPT_OUTS.items():
        os.environ.setdefault(name, value)
