"""reasoning-gym's tasks, against the real package."""

import inspect
import json
import re
from pathlib import Path

import pytest
from played import TOKENIZER, Engine, play

import etude
from etude.envs.adapters.inert import is_formula, is_literal
from etude.envs.opening import adapter


@pytest.fixture
def task():
    pytest.importorskip("reasoning_gym")
    return adapter("reasoning-gym")


def test_it_asks_for_reasoning_and_pays_only_the_tagged_answer(task):
    def rewards(form):
        def solving(rollout):
            prompt = TOKENIZER.decode(rollout.prompt)
            assert "step by step" in prompt
            terms = re.search(r"problem: (.*) =", prompt)[1]
            return form.format(sum(map(int, terms.replace(" ", "").replace("-", "+-").split("+")))) + "</s>"

        return [group.rewards for group in play(task, "ab", engine=Engine(solving), arguments={"task": "chain_sum"})]

    assert rewards("Adding them one by one, I get <answer>{}</answer>") == [[1.0]] * 2
    assert rewards("{}") == rewards("The answer is {}.") == [[0.0]] * 2


def test_a_seed_gives_the_librarys_question_from_one_data_set(task, monkeypatch):
    import reasoning_gym

    create, made = reasoning_gym.create_dataset, []
    monkeypatch.setattr(reasoning_gym, "create_dataset", lambda *a, **k: made.append(a) or create(*a, **k))
    asked = [task("leg_counting", instructions=False, max_animals=4).reset(seed)[0] for seed in range(5)]
    assert asked == [entry["question"] for entry in create("leg_counting", seed=0, size=5, max_animals=4)]
    assert len(made) == 1


def test_a_run_from_before_the_instructions_goes_on_without_them(task):
    environment = {"use": "reasoning-gym", "args": {"task": "chain_sum"}, "seeds": 4, "eval_seeds": 0}
    usual = {"model": "tiny", "rollout": {"problems": 1, "group": 2, "max_tokens": 1}, "out": "run"}
    etude.train(environment=environment | {"instructions": False}, steps=1, **usual)
    manifest = json.loads(Path("run/manifest.json").read_text())
    del manifest["revision"], manifest["settings"]["environment.instructions"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    assert etude.train(environment=environment, steps=2, **usual).metrics[-1]["step"] == 2
    assert "<answer>" not in Path("run/samples.jsonl").read_text()
    (env := task("chain_sum", instructions=False)).reset(0)
    assert env.step(env._entry["answer"])[1] == 1


def test_tasks_can_be_mixed(task):
    parts = [{"name": "leg_counting"}, {"name": "chain_sum", "weight": 2}]
    assert {"legs" in task("composite", datasets=parts).reset(seed)[0] for seed in range(9)} == {True, False}


def test_an_answer_that_its_scorer_cannot_read_earns_nothing(task):
    (env := task("prime_factorization")).reset(1)
    assert env.step("<answer>many</answer>")[1:] == (0.0, True, False, {"success": False, "unreadable": True})


def test_no_scorer_runs_an_answer_as_code(task):
    from reasoning_gym.factory import DATASETS

    from etude.envs.adapters.reasoning_gym import GUARDS

    runs_code = re.compile(r"(?<![\w.])eval\((?!entry)|parse_expr\(|sympify\(")
    assert {n for n, (kind, _) in DATASETS.items() if runs_code.search(inspect.getsource(kind.score_answer))} == {
        *GUARDS
    }
    for name in GUARDS:
        (env := task(name)).reset(0)
        assert env.step("<answer>open('ran', 'w')</answer>")[1] == 0
        assert env.step(f"<answer>{env._entry['answer']}</answer>")[1] == 1
    assert not Path("ran").exists()


def test_only_data_and_small_formulas_are_inert():
    assert all(map(is_literal, ("[[1, -2], ['Q', '_']]", "1 2 3", "ABCD")))
    assert not any(map(is_literal, ("oracle_answer", "[1] * 9**99", "print(1)", "A.b", "f'{print(1)}'")))
    assert all(map(is_formula, ("(4 + 8) * (6 / 3)", "exp(x**2)*atan(x)/2 + C", "(x**3 + 1)**(3/2)", "x^2")))
    assert not any(map(is_formula, ("9**9**9", "(9**99)**99", "9**(99*99)", "exec(chr(49))", "S(x)", "9**(1/.0001)")))
