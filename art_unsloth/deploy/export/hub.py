"""Uploading a finished export to the Hugging Face hub."""

import logging
from dataclasses import dataclass
from fnmatch import fnmatch

from art_unsloth.deploy.export.destination import CARD, Destination
from art_unsloth.errors import InputError, RunError
from art_unsloth.model_files import NEW_TOKEN, hub_reason
from art_unsloth.runs.folder import SEEN_TASKS

logger = logging.getLogger(__name__)

_ACCESS = f"Check the connection, and that your token may write. {NEW_TOKEN}"


@dataclass(frozen=True)
class Repository:
    name: str
    public: bool
    format: str

    @classmethod
    def reach(cls, name: str | None, public: bool, format: str) -> "Repository | None":
        """Finds before the export, which may take long, what would stop its upload."""
        if name is None:
            if public:
                raise InputError("--public is for an upload.", "Add --push OWNER/NAME.")
            return None
        from huggingface_hub import HfApi
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(name)
        except ValueError as error:
            cause = f"--push cannot be {name!r}."
            raise InputError(cause, "Name a repository as OWNER/NAME.") from error
        try:
            user = HfApi().whoami()
            if ((user.get("auth") or {}).get("accessToken") or {}).get("role") == "read":
                raise InputError(f"Cannot push to {name}: your token may only read.", _ACCESS)
            repository = cls(name if "/" in name else f"{user['name']}/{name}", public, format)
            repository._existing_files()
        except InputError:
            raise
        except Exception as error:  # the client lets its HTTP library's own errors through
            raise InputError(f"Cannot push to {name}: {hub_reason(error)}", _ACCESS) from error
        return repository

    def upload(self, export: Destination) -> str:
        """In one commit, so that the repository never holds half of it."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        logger.info("Uploading to %s.", self.name)
        added = {CARD if file == export.card else file.name: file for file in export.files()}
        added.pop(SEEN_TASKS, None)  # a digest would let anyone confirm a guess at a private task
        try:
            url = HfApi().create_repo(self.name, private=not self.public, exist_ok=True)
            # Transformers would load an earlier export's single file in place of new shards.
            stale = [
                CommitOperationDelete(name)
                for name in self._existing_files()
                if self.format == "merged"
                and fnmatch(name, "model*.safetensors*")
                and name not in added
            ]
            HfApi().create_commit(
                self.name,
                [*stale, *(CommitOperationAdd(name, file) for name, file in added.items())],
                commit_message=f"Upload the {self.format} export",
            )
        except Exception as error:
            cause = f"{export.path} is written and checked, but not uploaded: {hub_reason(error)}"
            raise RunError(cause, f"{_ACCESS} Then send it with `hf upload`.") from error
        return str(url)

    def _existing_files(self) -> list[str]:
        """Its visibility is never changed, since that would also apply to what it holds."""
        from huggingface_hub import HfApi, errors

        try:
            found = HfApi().model_info(self.name)
        except errors.RepositoryNotFoundError:
            return []
        if not found.private and not self.public:
            fix = "Add --public to upload there all the same, or name another repository."
            raise InputError(f"{self.name} exists and is public.", fix)
        if found.private and self.public:
            fix = "Leave --public out, or make it public in its settings on the hub."
            raise InputError(f"{self.name} exists and is private.", fix)
        names = [file.rfilename for file in found.siblings or ()]
        if self.format == "merged" and "adapter_config.json" in names:
            cause = f"{self.name} holds an adapter, which Transformers would load instead."
            raise InputError(cause, "Name another repository, or delete the adapter on the hub.")
        return names
