"""A checked job's model, loaded for as long as a command needs it."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

from art_unsloth.backends.loading import Backend, load_backend
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job

logger = logging.getLogger(__name__)


def load_model(job: Job, cleanup: ExitStack) -> Backend:
    """Its scratch files, and a vLLM server that it starts, go with `cleanup`."""
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="art-unsloth-")))
    logger.info("Loading %s.", job.config.model.name)
    with explaining_failures(job.config, is_loading=True):
        chat, budget = job.rules.chat, job.plan.budget if job.plan else None
        return load_backend(
            job.choice, job.config, chat, job.context_length, scratch, cleanup, budget
        )
