from art_unsloth.ui.context import Context


def build(context: Context) -> None: ...
