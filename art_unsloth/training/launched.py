"""A run under `torchrun` or `accelerate launch`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from art_unsloth.backends.launch import Launch
from art_unsloth.config import Config
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import closing_models
from art_unsloth.training.conducting import RunResult, Work
from art_unsloth.training.job import Job
from art_unsloth.training.loading import load_model
from art_unsloth.types import Kind

if TYPE_CHECKING:
    from art_unsloth.backends.link import Link
    from art_unsloth.training.stage import Workplace


def join_launch(config: Config, kind: Kind) -> None:
    """Refuses what cannot work, and picks this process's card."""
    launch = Launch.current()
    if launch.sharding:
        cause = f"The launch asks for {launch.sharding}, and each process needs the whole model."
        raise InputError(cause, "Launch with torchrun, or with `accelerate launch --multi_gpu`.")
    if launch.processes > 1:
        if kind != "grpo":
            launch.require_alone(kind)
        if config.grpo.vllm_mode == "server":
            raise InputError(
                "Several training processes cannot share one sampling server.",
                "Set it to colocate, or start one trainer with plain python.",
                "grpo.vllm_mode",
            )
        launch.claim_card(config.model)


def across(job: Job, launch: Launch) -> Job:
    """The batch settings are for each process, as in TRL."""
    config = job.config.model_copy(deep=True)
    config.grpo.gradient_accumulation_steps *= launch.processes
    return replace(job, config=config, processes=launch.processes)


def lead(launch: Launch, conduct: Callable[[Work], RunResult]) -> RunResult:
    """The first process's part, and all there is to a run of one."""
    link: Link | None = None

    def work(place: "Workplace") -> dict[str, Any]:
        nonlocal link
        from art_unsloth.backends.link import Link  # these import torch and TRL, so after Unsloth
        from art_unsloth.training.stages import run_stages

        with place.stop.safe_to_interrupt():
            link = Link(launch) if launch.processes > 1 else None
        return run_stages(place, link)

    try:
        result = conduct(work)
        if link:
            for rank in link.others:
                link.send(rank, result)
        return result
    finally:
        if link:
            link.close()


def assist(launch: Launch, job: Job) -> RunResult:
    logging.getLogger("art_unsloth").setLevel(logging.WARNING)
    with ExitStack() as cleanup:
        cleanup.enter_context(closing_models(job.rules.rewards))
        backend = load_model(job, cleanup)
        from art_unsloth.backends.link import Link
        from art_unsloth.training.assisting import Assistant

        cleanup.callback((link := Link(launch)).close)
        return Assistant(link, job, backend).run()
