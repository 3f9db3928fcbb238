"""Replacing a saved model in a folder that holds other files too."""

import json
from pathlib import Path

from etude.runs.saved_models import RECORD, saving

FOLDER = Path("model")


def save_adapter(step):
    with saving(FOLDER, {"step": step}) as partial:
        partial.mkdir()
        (partial / "adapter_model.safetensors").write_text(str(step))


def files():
    return {file.name: file.read_text() for file in FOLDER.iterdir() if file.name != RECORD}


def test_weights_that_the_user_put_beside_an_adapter_are_set_aside_and_not_deleted():
    save_adapter(1)
    (FOLDER / "model.safetensors").write_text("merged by the user")
    save_adapter(2)
    assert files() == {"adapter_model.safetensors": "2", "model.safetensors.earlier": "merged by the user"}


def test_weights_whose_record_has_no_checksums_are_replaced():
    save_adapter(1)
    (FOLDER / RECORD).write_text(json.dumps({"step": 1}))
    save_adapter(2)
    assert files() == {"adapter_model.safetensors": "2"}
