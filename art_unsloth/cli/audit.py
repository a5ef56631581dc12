"""The command that tries to cheat the rewards."""

import click

from art_unsloth import api
from art_unsloth.cli.options import SharedOptions, shared_options
from art_unsloth.cli.output import aligned, chatter_to_stderr
from art_unsloth.errors import excerpt
from art_unsloth.preflight.reward_audit import Audit
from art_unsloth.runs.files import to_json


@click.command()
@shared_options
@click.option(
    "--sample",
    type=click.IntRange(min=0),
    is_flag=False,
    flag_value=8,
    default=0,
    metavar="[GROUPS]",
    help="Also load the model and play real groups (8 by default).",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def audit(shared: SharedOptions, sample: int, as_json: bool) -> None:
    """Try to cheat the rewards, before a model does."""
    with chatter_to_stderr():
        report = api.audit_settings(shared.load(), sample)
    click.echo(to_json(report.as_dict(), indent=2) if as_json else describe_audit(report))
    click.get_current_context().exit(0 if report.ok else 1)


def describe_audit(report: Audit) -> str:
    names = list(next(iter(report.scores.values())))
    table = [[f"Mean over {report.tasks} tasks", *names]]
    for probe, scores in report.scores.items():
        table.append([probe, *("-" if (x := scores[n]) is None else f"{x:.2f}" for n in names)])
    lines = [*aligned(table), ""]
    if sampled := report.sampled:
        lines.append(
            f"Of {sampled['groups']} real groups, {sampled['dead_groups']:.0%} are dead "
            f"({sampled['dead_groups/too_hard']:.0%} too hard, "
            f"{sampled['dead_groups/too_easy']:.0%} too easy). "
            f"The mean total is {sampled['reward']:.2f}, and "
            f"{sampled['completions/clipped_ratio']:.0%} of the rollouts are cut off."
        )
    if constant := report.constant:
        lines.append(
            f"Always replying {excerpt(constant.answer)} is right for {constant.share:.0%} of the "
            "tasks, so that is the score to beat."
        )
    lines += [f"Not tested: {note}" for note in report.untested]
    lines += [f"Finding: {finding}" for finding in report.findings]
    count = len(report.findings)
    lines.append(f"{count} finding{'s' * (count > 1)}." if count else "No findings.")
    return "\n".join(lines)
