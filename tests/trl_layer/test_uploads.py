"""The drop-in's uploads, to a mock of the hub."""

import json
import os
from pathlib import Path

import pytest
import torch
from chat_models import PLAIN, byte_tokenizer
from hub_mock import TOKEN, Repo, log_out, mock_hub
from huggingface_hub import ModelCard
from peft import LoraConfig
from tiny_models import make_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from etude import EtudeError
from etude.trl import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore")
SYSTEM = {"role": "system", "content": "Be brief."}
ROWS = [{"prompt": [SYSTEM, {"role": "user", "content": f"confidential {n}"}]} for n in range(4)]
USUAL = {"max_steps": 2, "num_generations": 4, "max_completion_length": 3, "learning_rate": 3e-3, "push_to_hub": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("base"), byte_tokenizer("{{ mood }}" + PLAIN)
    tokenizer.save_pretrained(folder)
    make_model(vocab_size=len(tokenizer)).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(monkeypatch) as hub:
        yield hub


def varied(completions, **_):
    return [sum(map(ord, messages[0]["content"])) % 7 / 7 for messages in completions]


def trainer_of(model, rows=ROWS, peft_config=None, **settings):
    return GRPOTrainer(
        model, varied, GRPOConfig("out", **USUAL | settings), rows[:2], rows[2:], peft_config=peft_config
    )


def logits(model):
    return model(torch.arange(8)[None]).logits


def is_model_of(trainer, folder):
    return torch.allclose(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(trainer.model), atol=1e-5)


def leaks(repo, tmp_path):
    private = [TOKEN, "confidential", str(tmp_path.parent)]
    return [(name, text) for name, content in repo.files.items() for text in private if text.encode() in content]


def test_a_push_uploads_a_model_that_stands_alone_and_never_the_run(base, hub, tmp_path, monkeypatch):
    log_out(monkeypatch)
    settings = {"hub_token": TOKEN, "hub_model_id": "tuned", "hub_strategy": "end", "eval_strategy": "steps"}
    trainer = trainer_of(base, chat_template_kwargs={"mood": "Calm."}, **settings)
    trainer.train()
    repo = hub.repos["me/tuned"]
    assert (repo.private, repo.files, trainer.hub_model_id) == (False, {}, "me/tuned")
    Path("out/notes.txt").write_text("confidential")
    trainer.save_model()
    commit = trainer.push_to_hub(dataset_name="some/data", tags="mine")
    assert (repo.messages, commit.repo_url.repo_id) == (["Model save", "End of training"], "me/tuned")
    assert leaks(repo, tmp_path) == []
    assert [name for name in [*repo.files, *os.listdir("out")] if "/" in name or name.startswith(".")] == []
    assert is_model_of(trainer, repo.download("downloaded"))
    prompt = AutoTokenizer.from_pretrained("downloaded").apply_chat_template(ROWS[0]["prompt"][1:], tokenize=False)
    assert prompt == trainer.processing_class.apply_chat_template(ROWS[0]["prompt"], tokenize=False, mood="Calm.")
    assert trainer.processing_class.eos_token_id in json.loads(repo.files["generation_config.json"])["eos_token_id"]
    card = ModelCard.load("downloaded/README.md")
    assert (card.data.datasets, card.data.tags) == ("some/data", ["etude", "grpo", "mine"])
    assert [text for text in ("`varied`", "at step 2 |", "'me/tuned'") if text not in card.text] == []
    with pytest.raises(EtudeError, match=r"401.*is saved in"):
        trainer.push_to_hub(token="bad")
    assert trainer.accelerator.is_main_process


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [("every_save", set()), ("checkpoint", {"last-checkpoint"}), ("all_checkpoints", {"checkpoint-1", "checkpoint-2"})],
)
def test_checkpoints_go_up_as_hub_strategy_asks(strategy, folders, base, hub, tmp_path):
    settings = {"save_steps": 1, "save_total_limit": 1, "hub_always_push": True, "hub_private_repo": True}
    trainer = trainer_of(base, hub_strategy=strategy, **settings)
    trainer.train()
    repo = hub.repos["me/out"]
    assert repo.private
    assert {"Training in progress, step 1", "Training in progress, step 2"} <= {*repo.messages}
    assert {os.path.dirname(name) for name in repo.files} == {"", *folders}
    assert is_model_of(trainer, repo.download("downloaded"))
    assert leaks(repo, tmp_path) == []


def test_an_adapter_goes_up_alone_only_if_its_base_is_on_the_hub(base, hub, tmp_path, monkeypatch):
    rows = [{"prompt": [SYSTEM | {"content": f"confidential {n}"}, {"role": "user", "content": "?"}]} for n in range(4)]
    trainer = trainer_of(base, rows, LoraConfig(r=2), hub_strategy="end")
    trainer.train()
    trainer.push_to_hub()
    repo = hub.repos["me/out"]
    assert is_model_of(trainer, repo.download("downloaded"))
    assert ("adapter_config.json" in repo.files, leaks(repo, tmp_path)) == (False, [])
    trainer.model.active_peft_config.base_model_name_or_path = "someone/base"
    monkeypatch.setattr("etude.models.saving._loads_by_name", lambda *_: True)
    trainer.push_to_hub()
    assert json.loads(repo.files["adapter_config.json"])["base_model_name_or_path"] == "someone/base"
    assert ("model.safetensors" in repo.files, leaks(repo, tmp_path)) == (False, [])


def test_an_untrained_model_goes_to_a_branch_in_the_background(base, hub, tmp_path):
    trainer = trainer_of(base, push_to_hub=False, hub_revision="trial")
    assert hub.requests == []
    assert trainer.push_to_hub("First", blocking=False).result().commit_message == "First"
    assert hub.repos["me/out"].files == {}
    assert is_model_of(trainer, hub.repos["me/out"].download("downloaded", "trial"))


def test_failed_uploads_lose_nothing(base, hub, capsys):
    hub.failing = "/commit/"
    trainer = trainer_of(base)
    assert trainer.train().global_step == 2
    trainer.save_model()
    assert capsys.readouterr().err.count("Cannot upload to 'me/out'") == 2
    assert is_model_of(trainer, "out")
    assert not list(Path("out").glob(".upload-*"))
    hub.failing = None
    trainer.push_to_hub()
    assert is_model_of(trainer, hub.repos["me/out"].download("downloaded"))


def test_what_would_stop_an_upload_is_said_before_training(base, hub, capsys, monkeypatch):
    with pytest.raises(EtudeError, match="cannot name a repository"):
        trainer_of(base, hub_model_id="my model")
    hub.repos["me/out"] = Repo(private=False)
    trainer = trainer_of(base, hub_private_repo=True)
    assert "exists and is public" in capsys.readouterr().err
    with pytest.raises(EtudeError, match="nothing was sent"):
        trainer.push_to_hub()
    trainer_of(base, hub_token="expired")
    assert "must be allowed to write" in capsys.readouterr().err
    log_out(monkeypatch)
    trainer_of(base)
    assert "There is no token" in capsys.readouterr().err
    assert hub.repos["me/out"].files == {}
