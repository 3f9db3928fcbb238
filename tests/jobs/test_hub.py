from pathlib import Path

import pytest
from hub_mock import Repo, log_out, mock_hub

from etude import EtudeError
from etude.jobs.hub import check_hub, push_folder

MODEL = {"README.md": b"# Mine\n", "config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(monkeypatch) as hub:
        yield hub


def folder_of(files, name="export"):
    return Repo(True, {"main": files}).download(name)


def test_an_upload_is_private_unless_asked_otherwise(hub):
    assert push_folder(folder_of(MODEL), "tuned") == f"{hub.url}/me/tuned"
    push_folder(Path("export"), "me/shared", private=False)
    assert {name: repo.private for name, repo in hub.repos.items()} == {"me/tuned": True, "me/shared": False}
    assert hub.repos["me/tuned"].files == hub.repos["me/shared"].files == MODEL


def test_an_upload_never_changes_who_can_see_a_repository(hub):
    hub.repos |= {"me/open": Repo(private=False), "me/closed": Repo(private=True)}
    with pytest.raises(EtudeError, match=r"'me/open' exists and is public.*nothing was sent.*saved in export"):
        push_folder(folder_of(MODEL), "open")
    assert hub.requests == ["POST /api/repos/create", "GET /api/models/me/open"]
    push_folder(Path("export"), "closed", private=False)
    assert (hub.repos["me/closed"].private, hub.repos["me/closed"].files) == (True, MODEL)


def test_new_weights_replace_an_earlier_adapter_and_nothing_else(hub):
    others = {"LICENSE": b"text", "model.gguf": b"quantised", "last-checkpoint/model.safetensors": b"old"}
    hub.repos["me/tuned"] = Repo(
        True, {"main": others | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"}}
    )
    push_folder(folder_of(MODEL), "tuned")
    assert hub.repos["me/tuned"].files == others | MODEL
    push_folder(folder_of({"model.gguf": b"newer"}, "gguf"), "tuned")
    assert hub.repos["me/tuned"].files == others | MODEL | {"model.gguf": b"newer"}


@pytest.mark.parametrize("name", ["", "a/b/c", "my model", "../up", "https://example.com/me/tuned"])
def test_a_bad_name_is_refused_without_a_request(hub, name):
    with pytest.raises(EtudeError, match="cannot name a repository"):
        check_hub(name)
    assert hub.requests == []


def test_a_missing_token_is_refused_without_a_request(hub, monkeypatch):
    check_hub("tuned")
    log_out(monkeypatch)
    check_hub("tuned", token="given")
    with pytest.raises(EtudeError, match=r"no token.*hf auth login"):
        check_hub("tuned")
    assert hub.requests == []


@pytest.mark.parametrize("failing", ["/storage/", "/commit/"])
def test_a_failed_upload_loses_nothing_and_can_be_repeated(hub, failing):
    hub.failing = failing
    with pytest.raises(EtudeError, match=r"Cannot upload to 'me/tuned'.*saved in export"):
        push_folder(folder_of(MODEL), "tuned")
    assert hub.repos["me/tuned"].files == {}
    hub.failing = None
    push_folder(Path("export"), "tuned")
    assert hub.repos["me/tuned"].files == MODEL


@pytest.mark.parametrize(("name", "token"), [("tuned", "an-expired-token"), ("someone/else", None)])
def test_a_token_without_rights_is_explained_and_not_shown(hub, name, token):
    with pytest.raises(EtudeError, match="must be allowed to write") as caught:
        push_folder(folder_of(MODEL), name, token=token)
    assert "expired" not in str(caught.value)
    assert hub.repos == {}
