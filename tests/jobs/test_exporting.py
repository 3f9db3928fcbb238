"""An export stands alone, is checked against its run, and is never half written."""

import errno
import json
import os
import re
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import exported_runs
import pytest
import torch
import vision_models
from exported_runs import ROWS, SYSTEM, chat_tokenizer, save_chat_model, train
from helpers import Digits
from hub_mock import log_out, mock_hub
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from small_runs import lay_out, save_model
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, pipeline

import etude
from etude.cli import app
from etude.exporting.card import Card
from etude.models.source import ModelSource

run = exported_runs.run
SMALL = {"steps": 1, "rollout": {"problems": 2, "group": 2, "max_tokens": 2}, "out": "run"}
QUESTION = [{"role": "user", "content": "Why?"}]


def length(completion, **_):
    return float(len(completion))


def run_the_card(folder):
    [lines] = re.findall(r"^```python\n(.*?)^```", Path(folder, "README.md").read_text(), re.DOTALL | re.MULTILINE)
    with chdir(folder):
        exec(lines, scope := {})
    return scope


def prompt_of(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, tokenize=False)


def test_plain_transformers_gives_the_runs_answers_to_bare_questions(run, capsys):
    app(["export", str(run.path), "--out", "alone"], standalone_mode=False)
    assert "8 held-out problems: accuracy 100.0% (67.6% to 100.0%), against the run's 100.0%" in capsys.readouterr().err
    generate = pipeline("text-generation", "alone")
    replies = [generate([{"role": "user", "content": row["prompt"]}])[0]["generated_text"][-1] for row in ROWS]
    assert [reply["content"] for reply in replies] == [row["answer"] for row in ROWS]
    whole = [{"role": "system", "content": SYSTEM}, *QUESTION]
    assert prompt_of("alone") == chat_tokenizer().apply_chat_template(whole, tokenize=False, mood="!")


def test_the_card_names_the_runs_inputs_and_figures_and_nothing_private(run):
    card = ModelCard.load(etude.export(run, "alone") / "README.md")
    assert (card.data.license, card.data.base_model) == ("mit", None)
    for fact in ("`base`, whose licence is `mit`", "`letters.jsonl`", "`exact`", "Before training | 0.0% (0.0% to"):
        assert fact in card.text
    imitated = sum("imitation/replies" in row for row in run.metrics)
    assert f"{imitated} steps of imitation" in card.text
    assert ("reinforcement" in card.text.partition("Method")[2].partition("\n")[0]) == (
        imitated < run.metrics[-1]["step"]
    )
    assert not any(text in card.content for text in ("7*7", *ROWS[0].values()))
    assert not any(b"private-place" in file.read_bytes() for file in Path("alone").iterdir())
    assert run_the_card("alone")["result"]["generated_text"][-1]["role"] == "assistant"


def test_an_adapters_card_runs_with_the_runs_settings():
    adapted = train(".", steps=2, **{"optim.lora_rank": 2, "rollout.stop": ["```", "B"]})
    generate = run_the_card(etude.export(adapted, "adapter"))["generate"]
    assert Path("adapter/adapter_config.json").exists()
    assert (generate.generation_config.do_sample, generate.generation_config.max_new_tokens) == (False, 4)
    assert os.getcwd() not in Path("adapter/README.md").read_text()


def test_an_export_that_has_lost_the_gain_fails_and_is_not_uploaded(run, monkeypatch):
    export = ModelSource.export

    def untrained(source, policy, folder):
        export(source, policy, folder)
        shutil.copy(run.path.parent / "base/model.safetensors", folder)

    monkeypatch.setattr(ModelSource, "export", untrained)
    with mock_hub(monkeypatch) as hub, pytest.raises(etude.EtudeError, match="has lost all of the run's gain"):
        etude.export(run, "lost", push="me/lost")
    assert not hub.repos
    assert "**The export has lost all" in Path("lost/README.md").read_text()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_update_far_below_the_types_spacing_is_kept_on_average(dtype):
    model = AutoModelForCausalLM.from_pretrained(save_model())
    weight, step = model.model.layers[0].mlp.up_proj.weight, torch.finfo(getattr(torch, dtype)).eps / 8
    weight.data.fill_(1 + step)
    etude.train(lay_out(), model=model, steps=0)
    rounded = load_file(etude.export("run", dtype=dtype, check=False) / "model.safetensors")
    assert (rounded["model.layers.0.mlp.up_proj.weight"].double() - 1).mean() == pytest.approx(step, rel=0.1)


def test_python_objects_can_be_given_again_and_shared_turns_are_kept(capsys):
    opening = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    rows = [{"prompt": [*opening, {"role": "user", "content": letter}]} for letter in "abcd"]
    etude.train(model=save_chat_model(), data=rows[:2], eval=rows[2:], reward=length, **SMALL)
    assert "were not checked" in (etude.export("run", "unchecked") / "README.md").read_text()
    assert re.search("will not be checked. This run's data.eval was a Python object", capsys.readouterr().err)
    assert prompt_of("unchecked") == chat_tokenizer().apply_chat_template([*opening, *QUESTION], tokenize=False)
    with pytest.raises(etude.EtudeError, match=r"reward.use was a Python object"):
        etude.export("run", "checked", eval=rows[2:])
    etude.export("run", "checked", eval=rows[2:], reward=length)
    assert "100% of its replies are the same" in capsys.readouterr().err


@pytest.mark.parametrize(("systems", "kept"), [("aa", True), ("ab", False)])
def test_a_system_column_is_kept_if_all_rows_share_it_even_without_held_out_data(systems, kept, capsys):
    rows = [{"prompt": str(n), "system": f"Rule {text}."} for n, text in enumerate(systems)]
    Path("rows.json").write_text(json.dumps(rows))
    etude.train(model=save_chat_model(), data="rows.json", reward=length, **SMALL)
    assert ("Rule" in prompt_of(etude.export("run"))) == kept
    assert "will not be checked. No held-out data is set." in capsys.readouterr().err


def test_a_secret_in_the_system_prompt_stays_out(capsys):
    system = "Use postgres://me:Zq8FAKEx7Lw2@db/main"
    etude.train(model=save_chat_model(), data={"train": ROWS, "system": system}, reward=length, **SMALL)
    assert "postgres" not in prompt_of(etude.export("run"))
    assert "system prompt holds a secret" in capsys.readouterr().err


def test_a_run_that_only_imitates_is_checked_by_its_loss(capsys):
    rows = [{"messages": [{"role": "user", "content": c}, {"role": "assistant", "content": "x"}]} for c in "abcd"]
    etude.train(model=save_chat_model(), data=rows[:2], eval=rows[2:], steps=1, out="run", rollout={"max_tokens": 2})
    etude.export("run", eval=rows[2:])
    assert re.search(r"loss ([\d.]+), against the run's \1;", capsys.readouterr().err)


def test_each_role_of_a_team_is_exported_and_checked_in_its_own_place(capsys):
    team = {"use": Digits, "turns": 1, "policies": "per-role", "models": [save_model("a"), save_model("b", seed=1)]}
    etude.train(data=ROWS[:2], eval=ROWS[2:], team=team, **SMALL)
    etude.export("run", "team", eval=ROWS[2:], team={"use": Digits})
    assert "100% of its replies are the same" in capsys.readouterr().err
    assert sorted(os.listdir("team")) == ["README.md", "high", "low"]
    assert run_the_card("team")["name"] == "./high"


def test_an_image_text_model_keeps_its_processor_and_its_card_runs(capsys):
    rows = [{"prompt": "What?", "image": vision_models.picture(seed)} for seed in range(4)]
    data = {"train": rows[:2], "system": SYSTEM, "processor_args": {"do_image_splitting": False}}
    etude.train(model=vision_models.save("SmolVLM", "base"), data=data, eval=rows[2:], reward=length, **SMALL)
    capsys.readouterr()
    etude.export("run", "sees", eval=rows[2:], reward=length)
    assert "100% of its replies are the same" in (notes := capsys.readouterr().err)
    assert "prompts otherwise" not in notes
    processor = AutoProcessor.from_pretrained("sees")
    assert not processor.image_processor.do_image_splitting
    assert SYSTEM in processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    assert run_the_card("sees")["result"]["generated_text"][-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--format guff", "format 'guff' is not one of: transformers, gguf. Did you mean 'gguf'"),
        ("--format gguf --quantize q9", "quantisation 'q9' is not one of: q8_0"),
        ("--quantize q8_0", "Add --format gguf"),
        ("--public", "Add --push"),
        ("--push a/b/c", "cannot name a repository"),
        ("--push me/model", "There is no token"),
        ("--formt gguf", "--formt"),
        ("data.evl=x", "Unknown setting 'data.evl'"),
        ("data.system=Other", "part of what is exported"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, words, message, monkeypatch):
    log_out(monkeypatch)
    with pytest.raises(etude.EtudeError, match=message):
        app(["export", str(run.path), "--out", "new/out", *words.split()], standalone_mode=False)
    assert not Path("new").exists()


def test_a_run_with_no_weights_yet_is_refused(run):
    shutil.copytree(run.path, "young", ignore=shutil.ignore_patterns("model", "best", "checkpoints"))
    with pytest.raises(etude.EtudeError, match="has no weights yet"):
        etude.export("young", "out")
    assert not Path("out").exists()


def test_a_full_disk_leaves_nothing_half_written(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Card, "write", full)
    with pytest.raises(etude.EtudeError, match=r"disk is full, so nothing was written to .*out"):
        etude.export(run, "place/out", check=False)
    assert os.listdir("place") == []


def test_a_file_that_arrives_during_the_export_is_not_lost(run, monkeypatch):
    Path("out").mkdir()
    monkeypatch.setattr(Card, "write", lambda *_: Path("out/mine.txt").touch())
    with pytest.raises(etude.EtudeError, match="would be lost"):
        etude.export(run, "out", check=False)
    assert os.listdir("out") == ["mine.txt"]


def test_an_upload_is_private_and_one_that_failed_can_be_tried_again(run, monkeypatch):
    with mock_hub(monkeypatch) as hub:
        hub.failing = "commit"
        with pytest.raises(etude.EtudeError, match="give that folder to `etude export` with --push"):
            app(["export", str(run.path), "--out", "kept", "--push", "me/letters"], standalone_mode=False)
        hub.failing = None
        app(["export", "kept", "--push", "me/letters"], standalone_mode=False)
        app(["export", "kept", "--push", "me/open", "--public"], standalone_mode=False)
    assert (hub.repos["me/letters"].private, hub.repos["me/open"].private) == (True, False)
    assert hub.repos["me/letters"].files == {file.name: file.read_bytes() for file in Path("kept").iterdir()}
    assert "name = 'me/letters'" in Path("kept/README.md").read_text()


def test_an_adapter_on_a_local_base_is_uploaded_merged(monkeypatch):
    adapted = train(".", steps=1, **{"optim.lora_rank": 2})
    with mock_hub(monkeypatch) as hub:
        etude.export(adapted, push="me/whole", check=False)
    files = hub.repos["me/whole"].files
    assert "model.safetensors" in files
    assert not any(os.getcwd().encode() in content for content in files.values())


def test_an_export_and_a_chat_of_the_last_weights_name_a_better_model(run, capsys):
    shutil.copytree(run.path, "fallen")
    rows = [json.loads(line) for line in Path("fallen/metrics.jsonl").read_text().splitlines()]
    rows[-1] |= {"eval_accuracy": 0.0, "eval_reward": 0.0}
    Path("fallen/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for use in (lambda path: etude.export(path, tempfile.mkdtemp(dir="."), check=False), etude.chat):
        for path, is_told in [("fallen", True), ("fallen/best", False)]:
            use(path)
            assert ("The last model is not the best" in capsys.readouterr().err) == is_told
