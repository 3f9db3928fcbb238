"""Pictures in the report, and marks that no reader sees."""

import gc
import shutil
from pathlib import Path

import PIL.Image
import vision_models
from report_pages import on_a_phone, stored_run
from vision_models import picture

import etude
from etude.images import ImageLoader
from etude.jobs.reporting import report_job, transcript_job
from etude.runs import folder as run_folder
from etude.runs import thumbnails
from etude.runs.one_reply import one_reply, usual_reply
from etude.training.evaluation import measure, store_evaluation
from etude.types import Group, Problem, Rollout


def marked(seed, size=(24, 16)):
    return ImageLoader().text([picture(seed, size), "What is it?"], "the test")


def stored(folder):
    return {file.stem: file.stat().st_mtime_ns for file in folder.thumbnails.folder.iterdir()}


def test_a_runs_page_shows_its_pictures_after_the_data_is_gone(capsys):
    Path("data").mkdir()
    for seed in range(6):
        picture(seed, (600, 300)).save(f"data/{seed}.png")
    rows = [{"prompt": "What is it?", "image": f"data/{seed}.png"} for seed in range(6)]
    job = {
        "data": rows[:3],
        "eval": rows[3:],
        "rollout": {"problems": 3, "group": 2, "max_tokens": 2, "distinct": False},
    }
    etude.train(model=vision_models.save("LLaVA", "model"), reward=lambda completion: len(completion), steps=1, **job)
    shutil.rmtree("data")
    gc.collect()
    [page] = on_a_phone(report_job([Path("runs/etude")], Path("elsewhere/page.html")))

    assert len(list(Path("runs/etude/thumbnails").iterdir())) == 6
    assert len(page["pictures"]) >= 9
    assert all((width, height) == (256, 128) and shown <= 256 for width, height, shown in page["pictures"])
    assert len(page["tables"]["before-after"]) == 3
    assert "<image:" not in page["text"] + capsys.readouterr().err


def test_an_observations_picture_outlives_its_episode_and_a_lost_one_is_a_word():
    def play(batch, samples):
        messages = [{"role": "user", "content": str(text := marked(1))}]
        return [Group(batch[0], [Rollout(text.images, 0, [1], reward=0.0, messages=messages)])]

    folder, lost = stored_run("run", []), str(marked(2))
    problems = [Problem(lost, lost, {"long": "x" * 985 + lost}, "line 1")] * 2
    measure(problems, 1, play, lambda groups: None, chunk=1, attempts=(attempts := []))
    gc.collect()
    store_evaluation(folder, 0, attempts, None)
    move = {"turn": 1, "role": "a", "prompt": (seen := marked(3)), "chosen": 0}
    move["candidates"] = [{"text": lost, "reward": 1.0, "finish": "stop"}]
    folder.add_examples(folder.transcripts, [{"step": 1, "place": "line 1", "success": True, "moves": [move]}])
    assert stored(folder).keys() == {seen.images[0].digest, marked(1).images[0].digest}
    page = report_job([folder.path], None).read_text()
    assert page.count('<img class="thumbnail"') == 2
    for text in (page, transcript_job(folder.path, None)):
        assert "[image]What is it?" in text
        assert not any(mark in text for mark in ("<image:", "&lt;image:"))


def test_thumbnails_are_written_once_and_those_that_the_report_shows_outlast_the_bound(monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_KEPT", 12)
    monkeypatch.setattr(thumbnails, "KEPT_AFTER_PRUNING", 8)
    monkeypatch.setattr(run_folder, "LATEST_SAMPLES", 3)
    folder, texts = stored_run("run", []), [marked(seed) for seed in range(40)]
    folder.write_held_out([{"prompt": texts[0]}])
    (own := folder.thumbnails.folder / "mine.jpg").write_text("mine")
    first = stored(folder)
    for step, text in enumerate(texts):
        folder.add_examples(folder.samples, [{"step": step, "prompt": text}])
        assert len(stored(folder)) <= 12 + 1
        assert {recent.images[0].digest for recent in texts[max(0, step - 2) : step + 1]} <= stored(folder).keys()
    assert first.items() <= stored(folder).items()
    assert own.read_text() == "mine"


def test_a_row_keeps_only_its_first_few_pictures_and_a_file_that_is_gone_stops_nothing():
    folder, texts = stored_run("run", []), [marked(seed) for seed in range(20)]
    folder.add_examples(folder.samples, [{"prompt": "".join(texts)}])
    assert len(stored(folder)) == thumbnails.IMAGES_OF_A_ROW
    image = marked(99).images[0]
    image._read = lambda: b"no longer a picture"
    folder.add_examples(folder.samples, [{"prompt": repr(image)}])
    assert len(stored(folder)) == thumbnails.IMAGES_OF_A_ROW
    assert {PIL.Image.open(file).format for file in folder.thumbnails.folder.iterdir()} == {"JPEG"}


def test_two_pictures_with_the_same_words_are_two_prompts():
    def share(seeds):
        groups = [Group(Problem(marked(seed), None, {}, ""), [Rollout([0], 0, [1], text="a cat")]) for seed in seeds]
        return one_reply(list(map(usual_reply, groups))).get("one_reply")

    assert (share(range(10)), share([0] * 10)) == (1, None)
