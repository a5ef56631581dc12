"""The Use tab: chat with a run's model, evaluate it, export it and download the results."""

import json
from contextlib import suppress
from urllib.parse import urlencode

from art_unsloth.config.loading import absolute_path
from art_unsloth.dashboard import chat, html, launch, products, runs
from art_unsloth.dashboard.controls import box, button, download, fold, grid, row, select, upload
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.launch import Command, CommandName, PickedAdapter
from art_unsloth.dashboard.page import BUSY_SECONDS, Page, action
from art_unsloth.dashboard.products import FORMAT_NAMES, Product
from art_unsloth.dashboard.tabs import gains, picked_run
from art_unsloth.dashboard.transfers import MAX_DOWNLOAD_BYTES
from art_unsloth.data.files import SUFFIXES
from art_unsloth.deploy.exports import QUANTIZATIONS
from art_unsloth.errors import InputError
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import BEST, RunFolder

_TONES = dict[str, html.Tone](loaded="good", finished="good", stopping="warn", failed="bad")
_BASE_WEIGHTS = {"trained": "the weights that training saw", "original": "the original weights"}


def view(page: Page) -> Html:
    if not (name := _run(page)):
        return html.empty("There are no runs yet. Start one in the Start tab.")
    names = [each for each in runs.run_names(page.runs) if not runs.is_sweep(page.runs / each)]
    picker = select("use", "Run to use", names, name, sets={"checkpoint": None})
    try:
        adapters = _adapters(page)
    except InputError as error:
        return html.div("stack", row(picker), html.problems(error.problems))
    if page.get("checkpoint") not in adapters:
        page.set("checkpoint", None)
    if any(command.is_alive for command in [*launch.latest.values()]):
        page.refresh_in(1)
    checkpoints = select("checkpoint", "Checkpoint", adapters, next(iter(adapters), ""))
    results = html.div("columns even", _export(page), _evaluation(page))
    return html.div("stack", row(picker, checkpoints), results, _chat(page))


def _run(page: Page) -> str:
    """A sweep stands for its winner."""
    name = page.get("use") or picked_run(page)
    if name and runs.is_sweep(page.runs / name):
        sweep = runs.read_run(runs.run_path(page.runs, name)).sweep
        return f"{name}/{sweep.get('winner') or next(iter(sweep['trials']))}"
    return name


def _adapters(page: Page) -> list[str]:
    folder = RunFolder(runs.run_path(page.runs, _run(page)))
    named = [launch.FINAL] * folder.adapter.is_dir() + [BEST] * folder.best.is_dir()
    return [*named, *map(str, reversed(folder.checkpoint_steps()))]


def _pick(page: Page) -> PickedAdapter:
    checkpoint = page.get("checkpoint") or next(iter(_adapters(page)), None)
    return PickedAdapter(page.runs, _run(page), checkpoint, page.share_gpu)


@action
def stop(page: Page, name: CommandName) -> None:
    if command := launch.latest.get(name):
        command.stop()


def _export(page: Page) -> Html:
    format_ = page.get("export/format", "merged")
    options = [select("export/format", "Format", FORMAT_NAMES, format_)]
    if format_ in launch.QUANTIZED_FORMATS:
        options.append(
            select("export/quantization", "Quantization", QUANTIZATIONS, QUANTIZATIONS[0])
        )
    if format_ != "adapter":
        options.append(
            select("export/base", "After 4-bit training, merge into", _BASE_WEIGHTS, "trained")
        )
    listed = [_exported(page, each) for each in products.exports(page.runs / _run(page))]
    return html.card(
        "Export and download",
        f"An export is checked against the trained model. A download may have up to "
        f"{MAX_DOWNLOAD_BYTES >> 30} GiB.",
        grid(*options),
        row(button("Export", export, kind="primary")),
        page.message(export),
        _progress(page, "export"),
        html.div("stack", *listed),
        id="export",
    )


@action
def export(page: Page) -> None:
    quantization, base = page.get("export/quantization", QUANTIZATIONS[0]), page.get("export/base")
    launch.start_export(
        _pick(page), page.get("export/format", "merged"), quantization, base or "trained"
    )


def _exported(page: Page, product: Product) -> Html:
    facts = product.facts
    about = [FORMAT_NAMES.get(facts.get("format", ""), "An export")]
    if "step" in facts:
        source = f"step {facts['step']}" if facts["step"] else "before the first GRPO step"
        about.append(f"In {facts['precision']}, from {source}")
    if (survived := facts.get("check", {}).get("survived")) is not None:
        about.append(f"{survived:.1%} of what training changed survived the export")
    return _product(page, product, html.div("", ". ".join(about), "."))


def _product(page: Page, product: Product, *content: Html) -> Html:
    address = urlencode({"run": _run(page), "name": product.path.name})
    about = html.muted(f"{product.made:%Y-%m-%d %H:%M}, {product.size / 2**20:,.1f} MiB")
    title = html.div("grow", html.tag("b", product.path.name), about)
    return html.div(
        "product stack", row(title, download("Download", f"download?{address}")), *content
    )


def _evaluation(page: Page) -> Html:
    listed = [_evaluated(page, each) for each in products.evaluations(page.runs / _run(page))]
    return html.card(
        "Evaluation",
        "The run's own rewards score the base and the trained model.",
        row(
            box("eval/file", "Task file", placeholder="the held-out tasks"),
            upload("Upload tasks", take_tasks, SUFFIXES),
        ),
        fold(
            "evaluation",
            "More options",
            grid(
                box("eval/samples", "Samples per task", placeholder="for pass@k"),
                box("eval/length", "Longest reply", placeholder="as in the run"),
                box("eval/by", "Also give the result by column"),
            ),
        ),
        row(button("Evaluate", evaluate, kind="primary")),
        page.message(evaluate, take_tasks),
        _progress(page, "eval"),
        html.div("stack", *listed),
        id="evaluation",
    )


@action
def take_tasks(page: Page, path: str) -> None:
    page.set("eval/file", path)


@action
def evaluate(page: Page) -> None:
    file = page.get("eval/file").strip()
    options = {
        "--eval-file": file and absolute_path(file, page.presets),
        "--samples": page.number("eval/samples", "a number of samples"),
        "--set=eval.max_completion_length": page.number("eval/length", "a number of tokens"),
        "--by": page.get("eval/by").strip(),
    }
    Command("eval", _pick(page), [f"{flag}={value}" for flag, value in options.items() if value])


def _evaluated(page: Page, product: Product) -> Html:
    result = product.facts
    step = f" at step {result['checkpoint']['step']}" if "checkpoint" in result else ""
    about = (
        f"{result['models']['after']}{step} against {result['models']['before']}, on "
        f"{result.get('source') or 'the held-out tasks'}. {result['better']} tasks got better, "
        f"and {result['worse']} worse."
    )
    notes = map(html.muted, result.get("notes", ()))
    parts = (gains.headline(result["eval"]), *notes, gains.breakdown(result, "eval"))
    return _product(page, product, html.div("", about), *parts)


def _progress(page: Page, name: CommandName) -> Html:
    """Of the command that is running, or that has failed on this run. A result is in the list."""
    command = launch.latest.get(name)
    is_own = command and runs.run_name(command.trained.folder.path) == _run(page)
    if not command or not (command.is_alive or (is_own and command.status == "failed")):
        return html.div("command")
    is_loaded = name == "serve" and command.status == "running" and chat.base_url(command)
    status = "loaded" if is_loaded else command.status
    log = "" if is_loaded else runs.last_text(command.stderr, 40)
    cause = runs.cause_of_exit(log, command.process.returncode) if status == "failed" else ""
    end = button("Unload" if name == "serve" else "Stop", stop, name, kind="small stop")
    badge = html.badge(status, _TONES.get(status, "plain"))
    return html.div(
        "command stack",
        html.div(
            "run-title", html.tag("b", command.trained.name), badge, end if command.is_alive else ""
        ),
        html.notice(cause, "bad") if cause else "",
        html.log_tail(log.removesuffix(cause).strip()),
    )


def _chat_name(page: Page) -> str:
    """Other weights have another chat, even under the same name."""
    return f"chat/{launch.weights_of(_pick(page).find())}"


def _chat(page: Page) -> Html:
    turns = []
    with suppress(InputError):  # there is no adapter yet, which Send will say
        name = _chat_name(page)
        turns = [chat.caught_up(turn) for turn in json.loads(page.get(name, "[]"))]
        page.set(name, json.dumps(turns) if turns else None)
    if not all(map(chat.is_answered, turns)):
        page.refresh_in(BUSY_SECONDS)
    return html.card(
        "Chat",
        "Both models get the run's system prompt, and no tools.",
        html.tag("div", _conversation(turns), id="conversation"),
        row(
            html.div("grow", box("chat/message", "Message", lines=2, enter=send)),
            box("chat/temperature", "Temperature", "0"),
            box("chat/tokens", "Token limit", "256"),
            button("Send", send, kind="primary"),
            button("New chat", new_chat),
        ),
        page.message(send, new_chat),
        _progress(page, "serve"),
        id="chat",
    )


@action
def send(page: Page) -> None:
    if not (question := page.get("chat/message")).strip():
        raise InputError("The message is empty.", "Type one, then press Send.")
    typed, temperature = page.get("chat/temperature") or "0", -1.0
    with suppress(ValueError):
        temperature = float(typed)
    if not 0 <= temperature <= 2:
        raise InputError(f"{typed} is not a temperature.", "Type a number from 0 to 2.")
    tokens, name = page.number("chat/tokens", "a number of tokens") or 256, _chat_name(page)
    turns = [chat.caught_up(turn) for turn in json.loads(page.get(name, "[]"))]
    server = launch.chat_server(_pick(page))
    turns.append(chat.ask(server, turns, question, temperature=temperature, max_tokens=tokens))
    page.update({name: json.dumps(turns), "chat/message": None})


@action
def new_chat(page: Page) -> None:
    for turn in json.loads(page.get(name := _chat_name(page), "[]")):
        chat.forget(turn["id"])
    page.set(name, None)


def _conversation(turns: list[Row]) -> Html:
    if not turns:
        return html.empty("Send a message, and both models answer it. The first one loads them.")
    rows = (
        html.join(html.div("question", x["question"]), *map(_reply, x["replies"])) for x in turns
    )
    head = html.div("sides", html.tag("b", "Base"), html.tag("b", "Trained"))
    return html.join(head, html.div("chat-tail", html.div("sides", *rows)))


def _reply(reply: Row) -> Html:
    is_waiting = not (reply["text"] or reply["finish_reason"] or reply["error"])
    return html.div(
        "answer",
        html.div("words muted", reply["thought"]) if reply["thought"] else "",
        html.div("words", reply["text"]),
        html.tag("span", "…", classes="muted") if is_waiting else "",
        html.badge("cut off: tokens", "warn") if reply["finish_reason"] == "length" else "",
        html.notice(reply["error"], "bad") if reply["error"] else "",
    )
