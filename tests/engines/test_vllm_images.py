"""Images through vLLM, against the stand-in server. Problems differ only in their picture."""

import json
import shlex

import pytest
import transformers
import vision_models
from pictures import checkpoint, colour_of, from_url, prompter_of, square
from small_vllm import GENERATE, serving

import etude
from etude.engines.vllm.images import ImagePrompt
from etude.images import ImageLoader
from etude.types import Problem

ROWS = [{"prompt": "Colour?", "image": square(colour)} for colour in ("red", "blue")]
LORA = {"optim.lora_rank": 4}
UNSPLIT = {"data.processor_args": {"do_image_splitting": False}}


def varied(completion):
    return sum(completion.encode()) % 7


def train(server, family="SmolVLM", **settings):
    usual = {"data": ROWS, "reward": varied, "steps": 2, "out": "run", "engine.url": server and server.url}
    usual |= {"rollout": {"problems": 2, "group": 3, "max_tokens": 3}, "objective": "rloo", "optim.lr": 0.02}
    return etude.train(
        model=checkpoint(family), **usual | {"optim.dtype": "float32", "safeguards.recover": False} | settings
    ).metrics


def assert_in_sync(rows):
    assert all(row["grad_norm"] > 0 and row["sampler_gap"] < 1e-3 for row in rows)


def sent(server):
    return [body for path, body in server.calls if path == GENERATE]


def colours(body):
    return tuple(colour_of(from_url(part["url"])) for part in body["content_parts"])


@pytest.mark.parametrize("family", ["SmolVLM", "LLaVA", "Qwen2.5-VL", "Gemma 3"])
def test_the_server_samples_from_each_rows_picture_as_the_trainer_would(family):
    with serving(checkpoint(family)) as server:
        assert_in_sync(train(server, family, data=[*ROWS, {"prompt": "Colour?"}], **LORA))
    assert set(map(colours, sent(server))) == {("red",), ("blue",)}


def test_a_paused_rollout_goes_on_with_its_picture_and_the_processors_settings():
    with serving(checkpoint()) as server:
        assert_in_sync(train(server, allocation={"use": "pair", "prefix": 2, "budget": 0.9}, steps=1, **UNSPLIT))
    first = len(sent(server)[0]["token_ids"])
    assert {(len(body["token_ids"]) - first, body["sampling_params"]["max_tokens"]) for body in sent(server)} == {
        (0, 2),
        (2, 1),
    }
    assert all(body["mm_processor_kwargs"] == {"do_image_splitting": False} for body in sent(server))


def test_a_later_turn_is_sent_all_the_conversations_pictures():
    class Showing(etude.Env):
        def reset(self, problem):
            self.picture = problem.row["image"]
            return [square("white"), "Wait."]

        def step(self, reply):
            return etude.Step(varied(reply), self.picture)

    with serving(checkpoint()) as server:
        assert_in_sync(train(server, reward=None, environment={"use": Showing, "turns": 2}, steps=1))
    assert set(map(colours, sent(server))) == {("white",), ("white", "red"), ("white", "blue")}


def test_a_trained_tower_reaches_the_server_and_an_adapted_one_is_refused():
    with serving(checkpoint()) as server:
        assert_in_sync(train(server, **{"optim.freeze_vision": False}))
        trained, untrained = (
            model.model.vision_model for model in (*server.models.values(), vision_models.load(server.name))
        )
        assert not trained.post_layernorm.weight.equal(untrained.post_layernorm.weight)
        with pytest.raises(
            etude.EtudeError, match=r"leave out the adapter's layers in the vision tower.*freeze_vision"
        ):
            train(server, **LORA, **{"optim.freeze_vision": False}, out="adapted")


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"enable_scale_out": False}, {}, r"refuses every image.*403.*vllm serve .*--enable-scale-out"),
        ({"trust_request_mm_kwargs": False}, UNSPLIT, r"refuses every image.*vllm serve .*--trust-request-mm-kwargs"),
        ({}, {}, "other tokens than the trainer's processor.*must have the trainer's settings"),
    ],
)
def test_a_server_that_does_not_fit_images_is_refused_with_the_remedy(options, settings, message):
    with serving(checkpoint(), **options) as server:
        server.image_settings = {"do_image_splitting": False}
        with pytest.raises(etude.EtudeError, match=message):
            train(server, **settings)


def test_text_alone_needs_no_flag_for_images():
    with serving(checkpoint(), enable_scale_out=False) as server:
        assert_in_sync(train(server, data=[{"prompt": "Colour?"}] * 2, steps=1))


def test_a_conversation_that_the_server_reads_otherwise_costs_only_its_episode(capsys):
    with serving(checkpoint()) as server:
        faults = [[7]]
        server.routes[GENERATE] = lambda body: server.generate(
            body | {"token_ids": body["token_ids"] + (faults.pop() if faults else [])}
        )
        [row] = train(server, steps=1)
    assert row["failed/refused"] == 1
    assert_in_sync([row])
    assert "into other tokens than the trainer's" in capsys.readouterr().err


def test_a_server_of_our_own_is_given_the_flags_and_the_processors_settings(monkeypatch):
    def started(words, *_):
        raise etude.EtudeError(shlex.join(words))

    monkeypatch.setattr("etude.training.serving.ManagedServer", started)
    with pytest.raises(etude.EtudeError, match="--enable-scale-out --trust-request-mm-kwargs") as caught:
        train(None, engine={"use": "vllm", "command": "true"}, **UNSPLIT)
    words = shlex.split(str(caught.value))
    assert json.loads(words[words.index("--mm-processor-kwargs") + 1]) == {"do_image_splitting": False}


def test_newlines_that_gemma_joins_to_an_images_own_are_sent_apart():
    folder = vision_models.save("Gemma 3", "gemma")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    tokenizer.save_pretrained(folder)
    prompter = prompter_of(model=folder)
    problem = Problem(ImageLoader().text([square("red"), square("blue"), "Colour?"], "here"), None, {}, "here")
    tokens = prompter.encode(problem)
    assert {"\n" * 3, "\n" * 4} <= {prompter.verbatim([token]) for token in tokens}
    written = "<s><start_of_turn>user\n<start_of_image><start_of_image>Colour?<end_of_turn>\n<start_of_turn>model\n"
    assert ImagePrompt.of(tokens, prompter).collapsed == prompter.encode_text(written)
