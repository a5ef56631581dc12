"""What the check ran on."""

import platform
from importlib import metadata

from art_unsloth.backends.hardware import describe_hardware, missing_build_tools

_PACKAGES = (
    *("torch", "triton", "transformers", "peft", "accelerate"),
    *("trl", "unsloth", "unsloth_zoo", "bitsandbytes", "vllm"),
)


def describe(_place):
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        versions[name] = next((each.version for each in metadata.distributions(name=name)), None)
    summary = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    missing = missing_build_tools()
    return {"summary": summary, "versions": versions, "missing": missing, **describe_hardware()}
