"""The command that examines the installation and the GPU."""

import dataclasses
import itertools
from collections.abc import Iterator

import click

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.cli.options import SharedOptions, shared_options
from art_unsloth.cli.output import chatter_to_stderr
from art_unsloth.preflight.doctor import Finding, examine
from art_unsloth.preflight.doctor.self_test import self_test


@click.command()
@click.option("--gpu", is_flag=True, help="Also try every stage of a run (qwen-test by default).")
@shared_options
def doctor(shared: SharedOptions, gpu: bool) -> None:
    """Check versions, driver and bitsandbytes."""
    findings, problems = itertools.chain(examine(), _try_gpu(shared) if gpu else ()), 0
    while finding := _quietly_next(findings):  # printed as they come, as a later stage may crash
        click.echo(f"{finding.status:8}{finding.subject}: {finding.detail}")
        if finding.fix:
            click.echo(f"{'':8}Fix: {finding.fix}")
        problems += finding.status == "problem"
    click.echo(f"Problems: {problems}." if problems else "No problems found.")
    click.get_current_context().exit(1 if problems else 0)


def _quietly_next(findings: Iterator[Finding]) -> Finding | None:
    with chatter_to_stderr():
        return next(findings, None)


def _try_gpu(shared: SharedOptions) -> Iterator[Finding]:
    if not (shared.preset or shared.config):
        shared = dataclasses.replace(shared, preset="qwen-test")
    config = shared.load()
    if config.model.device == "auto" and not nvidia_gpus():
        fix = "Install the NVIDIA driver, or name another device, as in --set model.device=cpu."
        yield Finding("self-test", "problem", "There is no NVIDIA GPU to test.", fix)
    else:
        yield from self_test(config)
