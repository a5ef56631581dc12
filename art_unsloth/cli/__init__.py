"""The command line: arguments in, one call below, text out."""

import gc
import sys
from collections.abc import Sequence

import click

from art_unsloth.backends.launch import Launch
from art_unsloth.children import end_strays_at_exit
from art_unsloth.cli.audit import audit
from art_unsloth.cli.dashboard import dashboard
from art_unsloth.cli.deploy import evaluate, export, serve
from art_unsloth.cli.doctor import doctor
from art_unsloth.cli.planning import probe, sweep
from art_unsloth.cli.training import adapt, check, score, sft, tasks, train
from art_unsloth.errors import ExplainedError
from art_unsloth.training.terminal import say, show_log_messages

_INTERRUPTED = 130  # what shells report for Ctrl-C


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["train", *args]
        if args[0] != "train":
            Launch.current().require_alone(args[0])
        if args[0] != "dashboard":  # whose runs go on without it
            end_strays_at_exit()
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        train.format_options(ctx, formatter)


commands = _Commands(
    commands=[
        train,
        sft,
        adapt,
        check,
        probe,
        sweep,
        audit,
        tasks,
        score,
        evaluate,
        export,
        serve,
        dashboard,
        doctor,
    ],
    help="Make a language model better at your own task, with GRPO and LoRA on one GPU.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(50_000)  # at its default, the collector slows the libraries' imports down
    show_log_messages()
    try:
        status = commands.main(arguments, standalone_mode=False)
    except ExplainedError as error:
        for problem in error.problems:
            say(f"Error: {problem}", "red")
        sys.exit(error.exit_status)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(_INTERRUPTED)
    if status:
        sys.exit(status)
