"""Uploads an exported model to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from etude.errors import EtudeError, brief
from etude.utils.secrets import remember

# An earlier upload's files of these names could be loaded in place of the new weights.
LOADED = ["config.json", "adapter_config.json", "adapter_model.*", "model*.safetensors*", "pytorch_model*.bin*"]


def find_token(token: str | None = None) -> str | None:
    """Return the given token, or else the one from HF_TOKEN or `hf auth login`. No message will show it."""
    if token := token or get_token():
        remember(token)
    return token


def check_name(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise EtudeError(f"'{name}' cannot name a repository on the hub. Give NAME or OWNER/NAME. {error}") from None


def check_hub(name: str, token: str | None = None) -> None:
    """Refuse a bad name or a missing token before any work is done. This sends no request."""
    check_name(name)
    if not find_token(token):
        raise EtudeError(f"There is no token with which to upload to '{name}'. Run `hf auth login`, or set HF_TOKEN.")


def push_folder(folder: Path, name: str, private: bool = True, token: str | None = None) -> str:
    """Upload all of a folder's files to a model repository, and return the repository's URL."""
    try:
        repository = Repository(name, private, token)
        return str(repository.upload(Path(folder), "Upload a model trained with Etude").repo_url)
    except EtudeError as error:
        raise EtudeError(f"{error} The model is saved in {folder}.") from error


class Repository:
    """A model repository, which is created if need be.

    `private=None` takes the owner's default. An existing repository keeps its visibility, so `private=True` refuses a
    public one.
    """

    def __init__(self, name: str, private: bool | None, token: str | None = None) -> None:
        check_hub(name, token)
        self.name, self._api = name, HfApi(token=find_token(token))
        with self._explained():
            self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            self.is_private = bool(self._api.model_info(self.name).private)
        if private and not self.is_private:
            raise EtudeError(
                f"'{self.name}' exists and is public, and this upload is to be private, so nothing was sent. "
                "Choose another name, make the repository private, or ask for a public upload."
            )

    def upload(self, folder: Path, message: str | None, revision: str | None = None, place: str = "") -> CommitInfo:
        """Commit a folder's files to the branch `revision`, under the path `place`."""
        with self._explained():
            if revision and not revision.startswith("refs/"):
                self._api.create_branch(self.name, branch=revision, exist_ok=True)
            return self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                path_in_repo=place,
                commit_message=message,
                revision=revision,
                delete_patterns=LOADED if any(folder.glob("*.safetensors")) else None,
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's client raises many kinds.
            status = getattr(getattr(error, "response", None), "status_code", None)
            advice = " The token must be allowed to write there." if status in (401, 403) else ""
            raise EtudeError(f"Cannot upload to '{self.name}' ({brief(error)}).{advice}") from error
