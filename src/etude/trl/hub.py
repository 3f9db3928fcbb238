"""A saved model's card, and its upload to the hub."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData

from etude.errors import EtudeError, brief
from etude.runs.saved_models import CARD, RECORD
from etude.utils.files import read_record, write_text

NO_TOKEN = "There is no token for the hub, so the model is only saved, in {}. `hf auth login` gives one."


def write_card(folder: Path, name: str, method: str, base: str, dataset: str | None, tags: Collection[str]) -> None:
    """Write the model's card. A base or a data set that is a folder on the user's machine is not named in it."""
    base_model, data = (given if given and not os.path.exists(given) else None for given in (base, dataset))
    about = ModelCardData(
        model_name=name, base_model=base_model, datasets=data, library_name="transformers", tags=sorted(tags)
    )
    origin = f" from {base_model}" * bool(base_model) + f" on {data}" * bool(data)
    text = f"---\n{about.to_yaml()}\n---\n\n# {name}\n\nThis model was trained{origin} with {method}, using Etude.\n"
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / CARD, str(ModelCard(text)))


def upload(folder: Path, name: str, token: str, private: bool | None, revision: str | None, message: str | None) -> Any:
    """Upload the model and its card, and nothing else that the folder holds. Returns the repository and the commit."""
    api, files = HfApi(token=token), sorted({*read_record(folder / RECORD)["checksums"], CARD})
    try:
        repository = api.create_repo(name, private=private, exist_ok=True).repo_id
        if revision:
            api.create_branch(repository, branch=revision, exist_ok=True)
        return repository, api.upload_folder(
            repo_id=repository, folder_path=folder, allow_patterns=files, revision=revision, commit_message=message
        )
    except Exception as error:  # The hub's client raises many kinds.
        raise EtudeError(f"Cannot upload to '{name}' ({brief(error)}). The model is saved in {folder}.") from error
