"""What a run, a team's run, several runs and a search are said to come to."""

import html
import json
import random
import re
import shutil
from pathlib import Path

import pytest
from report_pages import FIXTURE, on_a_phone, stored_run
from small_runs import lay_out

import etude
from etude.discovery.folder import SearchFolder
from etude.discovery.report import conclusion
from etude.jobs.reporting import report_job
from etude.runs.comparison import summarise
from etude.runs.conclusion import conclude
from etude.runs.report import write_comparison
from etude.training.evaluation import interval

HEALTHY = {"accuracy": 0.5, "reward": 0.5, "informative": 0.6, "all_wrong": 0.2, "all_right": 0.2, "truncated": 0.0}
STUCK = {"accuracy": 0.03, "informative": 0.18, "all_wrong": 0.82, "all_right": 0.0, "truncated": 0.98}
IMITATES = dict.fromkeys(HEALTHY) | {"imitation/replies": 16, "loss": 0.5}
PLATEAU, RISE = [0.2, 0.5, 0.6, 0.61, 0.6, 0.61], [0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
NO_REWARD = {"reward.use": ["none"]}


def made_up(values, batch=(), every=20, problems=400, figure="accuracy", name="run", **settings):
    """A finished run with these held-out values, if they are not None. `batch` changes the steps' own metrics."""
    rows = []
    for step in range(every * (len(values) - 1) + 1):
        row = {"step": step, "tokens": 100 * step, "seconds": 2.0 * step}
        row |= HEALTHY | (batch(step) if callable(batch) else dict(batch)) if step else {"reward": None}
        if not step % every and (value := values[step // every]) is not None:
            right = round(value * problems)
            bounds = interval([1] * right + [0] * (problems - right), 1) if figure == "accuracy" else None
            row |= {"eval_accuracy": None, f"eval_{figure}": value, "eval_pass@1_interval": bounds}
        rows.append(row)
    usual = {"steps": step, "curriculum.use": "uniform", "optim.lr": "auto", "optim.schedule": "constant"}
    folder = stored_run(name, rows, **usual | {"rollout.max_tokens": 16, "rollout.group": 8} | settings)
    folder.write_status("finished")
    return folder


def noisy(truth):
    rng = random.Random(0)
    return lambda step: {"accuracy": truth(step) + rng.uniform(-0.05, 0.05)}


CASES = {
    "cut off": (
        {"values": [0.02, 0.03, 0.02, 0.03], "batch": STUCK, "problems": 32},
        r"^The run has levelled off.*\nThe likely cause: .*98% of completions were cut off.*82% of groups were all "
        r"wrong.*\nTry rollout.max_tokens=64, in place of 16",
    ),
    "all wrong": (
        {"values": [0.02, 0.03, 0.02], "batch": STUCK | {"truncated": 0}},
        r"levelled off.*\nThe likely cause: .*82% of groups were all wrong.*\nTry curriculum=curator",
    ),
    "by heart": (
        {"values": PLATEAU, "batch": {"accuracy": 0.85}},
        r"^The run has levelled off\. .*20.0% at step 0 to 61.0% at step 100.*\n.*85% of the latest.*\nTry more",
    ),
    "few groups teach": (
        {"values": PLATEAU, "batch": {"informative": 0.1}},
        r"only 10% of groups.*\n.*rollout.group=16",
    ),
    "no fault": ({"values": PLATEAU}, r"levelled off.*\n.*the metrics show no fault.*\nTry rollout.problems="),
    "rate too low": ({"values": [0.5] * 4, "optim.lr": 1e-8}, r"no clear gain.*\n.*1e-08, which may be too low"),
    "rate too high": (
        {"values": [0.5, 0.6, 0.0], "batch": STUCK, "optim.lr": 0.1},
        r"^The model has got worse.* 60.0% at step 20 to 0.0%.*\n.*too high.*\nTry optim.lr=auto[^\n]*folder\.$",
    ),
    "improving": ({"values": RISE}, r"^The run is still improving.*Since step 60.* \+20.0 ± .*\nTry steps=200"),
    "improving though cut off": (
        {"values": RISE, "batch": STUCK},
        r"^The run is still improving.*\nWhat holds it back",
    ),
    "out of tokens": ({"values": RISE, "steps": 900, "token_limit": 10_000}, "Try token_limit=20000"),
    "out of a dip": ({"values": [0.2, 0.6, 0.6, 0.3, 0.6, 0.6]}, "^The run has levelled off"),
    "short": ({"values": [0.5, 0.5, 0.5], "every": 2}, "^The run is too short to tell"),
    "short with a gain": ({"values": [0.2, 0.6], "every": 5}, "^The model has improved, and the run is too short"),
    "few problems": ({"values": [0.5] * 6, "problems": 6}, r"^The figures are too noisy.*\nGive more held-out"),
    "two evaluations": (
        {"values": [0.2, 0.7], "every": 100, "batch": noisy(lambda step: 0.2 + step / 200)},
        "^The run is still improving.*training accuracy has changed",
    ),
    "solved": ({"values": [0.3, 0.97, 0.98, 0.98]}, r"^The held-out problems are solved\. [^\n]*$"),
    "solved from the start": ({"values": [0.99, 0.99]}, "solved, and already were at step 0"),
    "solved, of six": ({"values": [0, 1], "problems": 6}, "so few that they vouch for only 61%"),
    "only imitates": (
        {"values": [3, 2, 1.4, 1], "figure": "loss", "batch": IMITATES} | NO_REWARD,
        "^The run is still improving. Held-out loss went from 3 at step 0 to 1 at step 60",
    ),
    "imitates by heart": (
        {"values": [3, 1.5, 1.7, 2], "figure": "loss", "batch": IMITATES} | NO_REWARD,
        r"^The model has got worse.*\n.*by heart.*\nTry steps=20,",
    ),
    "has imitated all it can": (
        {"values": [3, 0.5, 0.5, 0.5], "figure": "loss", "batch": IMITATES} | NO_REWARD,
        r"^The run has levelled off\. .*\n.*\nTry a reward",
    ),
    "still imitates": ({"values": PLATEAU, "batch": IMITATES}, r"has yet to learn from its own.\nTry steps=200"),
    "no held-out problems": (
        {"values": [None] * 6, "batch": noisy(lambda step: 0.2 + step / 200)},
        "^The run is still improving. Training accuracy",
    ),
    "no held-out problems, flat": ({"values": [None] * 6, "batch": noisy(lambda step: 0.5)}, "^The run has levelled"),
    "a curriculum hides progress": (
        {"values": [None] * 6, "batch": {"curriculum/chosen": 1}, "curriculum.use": "curator"},
        "^The run's figures cannot tell.*The curriculum chose.*data.eval.$",
    ),
    "untrained": ({"values": [0.3]}, "^The model has not been trained yet. Held-out accuracy was 30.0% at step 0.$"),
}


@pytest.mark.parametrize(("run", "words"), CASES.values(), ids=CASES)
def test_each_kind_of_run_gets_its_own_conclusion_and_one_thing_to_try(run, words):
    text = "\n".join(conclude(made_up(**run)).lines())
    assert re.search(words, text)
    assert text.count("Try ") <= 1
    assert text.count("new `out`") <= 1


def test_a_run_that_has_steps_left_is_not_told_to_take_more():
    folder = made_up(RISE, steps=500)
    folder.write_status("stopped")
    assert [line.partition(".")[0] for line in conclude(folder).lines()] == ["The run is still improving"]


def test_the_terminal_ends_with_what_the_page_begins_with(capsys):
    held_out = [{"prompt": f"{number}+2?"} for number in range(6)]
    run = etude.train(lay_out(), reward=lambda completion: 0.0, eval=held_out, steps=12, rollout={"max_tokens": 1})
    *lines, where = capsys.readouterr().err.splitlines()[-4:]
    page = (run.path / "report.html").read_text().partition("<h1>")[2].partition("<script")[0]
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())
    assert lines[0].startswith("The run has levelled off")
    assert where.startswith("Finished step 12")
    assert " ".join(lines) in text.partition("Finished")[0]
    assert (text.count("rollout.max_tokens"), text.count("new `out`")) == (1, 1)


def test_an_overlay_says_which_run_or_arm_leads_if_their_problems_are_the_same():
    def heading(*folders):
        page = html.unescape(report_job([folder.path for folder in folders], Path("both.html")).read_text())
        return "".join(re.findall("<strong>(At equal cost.*?)</strong>", page))

    slow, fast = made_up([0.2, 0.3, 0.4, 0.9], name="slow"), made_up([0.2, 0.4, 0.6], name="fast")
    assert re.search(r"4,000 generated tokens\), 'fast' is ahead of 'slow' by 20.0 ± .* is beyond", heading(slow, fast))
    assert "within noise" in heading(fast, made_up([0.2, 0.4, 0.62], name="close"))
    ends = {"a/seed-0": 0.5, "a/seed-1": 0.7, "b/seed-0": 0.6, "b/seed-1": 0.4}
    assert "'a' is ahead of 'b' by 10.0 ±" in heading(*(made_up([0.2, end], name=name) for name, end in ends.items()))
    manifest = fast.manifest()
    (fast.path / "manifest.json").write_text(json.dumps(manifest | {"data": {"data.eval": "other"}}))
    assert not heading(slow, fast)


def test_a_search_says_what_won_and_how_it_stands():
    result = SearchFolder(FIXTURE / "search").read_result()
    text = conclusion(result)
    assert text.startswith("Candidate 1 of 3 won, with a reward and an observation of size 6.")
    assert all(words in text for words in ("within noise of random actions, at 8.6%", "No baseline was trained"))
    baseline = {"success": 0.5, "interval": [0.4, 0.6]}
    text = conclusion(result | {"baseline": baseline, "against_baseline": "worse"})
    assert re.search(r"worse than .* environment's own .* 50.0% .* -48.4 points, which is beyond noise\.$", text)
    text = conclusion(result | {"baseline": baseline | {"is_sparse": True}, "against_baseline": "unclear"})
    assert text.startswith("Candidate 1 of 3 was exported without a clear lead")
    assert re.search("does not clearly beat .* success alone.* within noise", text)
    assert "policy alone had 25.0%" in conclusion(result | {"by_seed": [0.25, 0.5], "policy_success": 0.25})
    assert conclusion(result | {"mode": "sparse", "winner": 0}).startswith("Nothing was searched for")


def test_a_teams_figures_are_labelled_and_its_page_fits_a_phone_as_do_a_comparisons_and_a_searchs():
    for name in ("roles", "search"):
        shutil.copytree(FIXTURE / name, name)
    arms = {f"{'rollout.problems=16 ' * 3}{name}": [made_up(RISE, name=name).read_metrics()] for name in "ab"}
    write_comparison(Path("arms.html"), summarise(arms, [0]), arms)
    team, search, comparison = on_a_phone(
        *(report_job([Path(n)], None) for n in ("roles", "search")), Path("arms.html")
    )

    rows = [json.loads(line) for line in Path("roles/metrics.jsonl").read_text().splitlines()][1:]
    table = team["tables"]["Each role's moves in training, over the last 3 steps"]
    for role, shown in zip(("first", "second"), table, strict=True):
        lengths = [row[f"role/{role}/length"] for row in rows]
        assert (shown["Role"], shown["Tokens in a move"]) == (role, f"{sum(lengths) / 3:.1f}")
        assert team["charts"]["Tokens in a move, by role"][role] == lengths
    assert list(team["charts"]["Reward, all roles"]) == [
        "of a candidate move, in training",
        "of a whole episode, held out",
    ]
    assert list(team["charts"]["Gradient norm, by policy"]) == ["first", "second"]
    assert not {"training batch", "held out"} & {label for chart in team["charts"].values() for label in chart}
    assert all(text in team["text"] for text in ("share of whole episodes", "The move of first, in turn 1"))
    assert "before-after" not in team["tables"]
    assert "Candidate 1 of 3 won" in search["text"]
    assert "are level" in comparison["text"]
