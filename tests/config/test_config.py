import re
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT

from etude import EtudeError
from etude.config import SearchConfig, load_as, load_config, read_settings, recipes
from etude.config.sources import KEYS, SCHEMAS, flatten, override, parse_overrides


def configure(*words, source=None):
    return load_config(override(read_settings(source), parse_overrides(words)))


def test_overrides_read_as_a_shell_leaves_them():
    config = configure(
        "optim.lr=3e-5",
        "out=2024",
        "data.chat=False",
        "data.system=Be brief, x=1",
        "data.chat_args.enable_thinking=false",
        "reward=[math,exact]",
        "reward.weights=[1,0.5]",
        "rollout.temperature=2",
        "data.eval=",
        source="chains",
    )
    assert (config.optim.lr, config.rollout.temperature, Path(config.out).name) == (3e-5, 2, "2024")
    assert (config.data.chat, config.data.system, config.data.eval) == (False, "Be brief, x=1", None)
    assert config.data.chat_args == {"enable_thinking": False}
    assert (config.reward.use, config.reward.weights) == (["math", "exact"], [1, 0.5])


def test_a_list_of_names_needs_no_brackets():
    assert configure("reward=math,exact").reward.use == ["math", "exact"]


def test_a_file_saved_on_windows_finds_the_data_beside_it():
    Path("job").mkdir()
    Path("job/a.jsonl").touch()
    Path("job/r.py").touch()
    Path("job/sums.toml").write_bytes(
        b'\xef\xbb\xbfdata = "a.jsonl"\r\n[reward]\r\nuse = ["math", {use = "r.py:f", weight = 2}]\r\n'
    )
    config = configure(source="job/sums.toml")
    assert config.data.train == str(Path("job/a.jsonl").absolute())
    assert (config.reward.use, config.reward.weights) == (["math", f"{Path('job/r.py').absolute()}:f"], [1, 2])
    assert config.out == str(Path("runs/sums").absolute())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("rollout.grup=4", "Did you mean 'rollout.group'?"),
        ("lr=1", "Did you mean 'optim.lr'?"),
        ("num_train_epochs=1", "'steps'? It counts updates, not epochs"),
        ('optim.lr="1e-5"', "valid number, without quotes"),
        ("num_generations=4", "Did you mean 'rollout.group'?"),
        ("actor_rollout_ref.rollout.n=4", "Did you mean 'rollout.group'?"),
        ("--model", "Expected key=value"),
        ("stepz=1", "Did you mean 'steps'?"),
        ("steps=many", "steps = 'many'"),
        ("steps=-1", "steps = -1"),
        ("optim.lr=nan", "optim.lr = nan"),
        ("rollout.group=1", "at least 2 rollouts"),
        ("rollout.group=0", "at least 2 rollouts"),
        ("optim.average=0.99", 'must be true, false or "auto"'),
        ("objective=ppo", "'rloo', 'grpo'"),
        ("reward.weights=[1,2]", "reward.weights has 2"),
        ("steps", "Expected key=value"),
    ],
)
def test_bad_settings_are_named(word, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        configure(word)


def test_a_folder_called_code_is_a_reward_only_if_it_holds_a_model():
    Path("code").mkdir()
    assert load_config({"reward.use": "code"}).reward.use == ["code"]
    Path("code/config.json").touch()
    assert load_config({"reward.use": "code"}).reward.use == [str(Path("code").absolute())]
    assert load_config({"team.use": "code"}).team.use == "code"


@pytest.mark.parametrize("key", ["reward.use", "tools.use", "team.use", "objective.use"])
def test_a_file_does_not_take_the_place_of_built_in_code(key):
    name = {"reward.use": "countdown", "tools.use": "python", "team.use": "sudoku", "objective.use": "grpo"}[key]
    Path(name).mkdir()
    assert flatten(load_config({key: name}).recorded())[key] in (name, [name])


def test_each_command_names_the_owner_of_a_setting_that_is_not_its_own():
    with pytest.raises(EtudeError, match=r"ppo\.lr is a setting of `etude discover`"):
        configure("ppo.lr=0.1")
    with pytest.raises(EtudeError, match=r"judge\.args\.top_p is a setting of `etude train`"):
        load_as(SearchConfig, {"judge.args.top_p": 0.5})


@pytest.mark.parametrize("word", ["proposer.url=https://example.com?key=FAKE1234", "proposer.key_variable=sk-FAKE1234"])
def test_an_error_in_a_proposers_settings_quotes_no_secret(word):
    with pytest.raises(EtudeError, match=word.partition("=")[0]) as raised:
        load_as(SearchConfig, parse_overrides([word, "proposer.model=m"]))
    assert "FAKE" not in str(raised.value)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_schemas_lists_name_its_own_settings(schema):
    own = {key for key in KEYS if key.partition(".")[0] in schema.model_fields}
    assert set(schema.PATHS) <= own
    assert set(schema.MAY_CHANGE) <= own | schema.model_fields.keys()


def test_bad_files_are_named():
    Path("a.toml").write_text("steps = 1\nmodel = gpt2\n")
    with pytest.raises(EtudeError, match=r"a\.toml is not valid TOML.*line 2"):
        configure(source="a.toml")
    with pytest.raises(EtudeError, match="Did you mean 'chains'"):
        configure(source="chain")


def test_a_files_keys_may_be_in_any_case_and_an_unknown_one_has_its_line():
    Path("a.toml").write_text("\ufeffSteps = 3\r\n\r\n[DATA]\r\n\tChat_Args = {Upper = 1}\r\n[Optim]\r\nLR = 0.5\r\n")
    config = configure(source="a.toml")
    assert (config.steps, config.data.chat_args, config.optim.lr) == (3, {"Upper": 1}, 0.5)
    for text, message in [
        ("steps = 1\n[optim]\nsteps = 2\n[warm_start]\nsteps = 3", "'optim.steps' in a.toml, line 3"),
        ("\n[rolout]\ngroup = 2", "'rolout' in a.toml, line 2"),
        ("steps = 1\nSteps = 2", "line 2 sets 'steps' a second time"),
        ("My settings\nsteps = 1", "not valid TOML.*line 1"),
    ]:
        Path("a.toml").write_text(text)
        with pytest.raises(EtudeError, match=message):
            configure(source="a.toml")


def checked(settings):
    return load_as(SearchConfig, settings) if "task.use" in settings else load_config(settings)


@pytest.mark.parametrize("name", recipes.names())
def test_every_recipe_is_valid(name):
    config = checked(read_settings(name))
    if isinstance(config, SearchConfig):
        assert config.task.use == name
    else:
        assert all((config.model, config.data.train, config.data.eval))


def test_the_manuals_examples_are_valid():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
            checked(flatten(tomllib.loads(example)))
