"""Each family's prompts, samples and gradients with images, against plain transformers."""

import json
from functools import wraps

import pytest
import torch
import vision_models
from tiny_models import DEVICE, needs_gcc, relative_error
from vision_models import FAMILIES, picture, plain_inputs, plain_logprobs

from etude.config import load_config
from etude.engines import make_engine
from etude.engines.local import LocalEngine
from etude.engines.paged import backend as paged
from etude.errors import EtudeError
from etude.images import ImageLoader
from etude.images.tokens import images_of, token_ids
from etude.learner.scoring import Scorer
from etude.models import tower_attention
from etude.models.image_text import vision_weights
from etude.models.packing import Packing
from etude.models.source import ModelSource
from etude.types import Problem, Rollout, Sample, Sampling

FIRST, SECOND, TALL, SMALL = picture(0), picture(1), picture(2, (12, 40)), picture(3, (9, 5))
# The first two differ only in their picture, and the last has none.
CONTENTS = [[FIRST, "What?"], [SECOND, "What?"], [FIRST, "Which of", TALL, SMALL, "is it?"], ["Only", TALL], ["Text."]]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, name):
            return self.setdefault(name, vision_models.save(name, tmp_path_factory.mktemp("model")))

    return Folders()


def source_of(folder, **settings):
    return ModelSource(
        folder, None, load_config({"model": folder, "optim.dtype": "float32", "device": DEVICE} | settings)
    )


def problem_of(content):
    return Problem(ImageLoader().text(content, "here"), None, {}, "row 1")


def messages_of(content):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in content]
    return [{"role": "user", "content": parts}]


def sampled(source, engine, contents, size=3, **options):
    prompts = [source.prompter.encode(problem_of(content)) for content in contents]
    groups = [[Rollout(prompt, 7 * n + i) for i in range(size)] for n, prompt in enumerate(prompts)]
    rollouts = [rollout for group in groups for rollout in group]
    engine.generate(rollouts, Sampling(5, trains=True), **options)
    engine.generate(rollouts, Sampling(5, trains=True))
    return groups


def assert_as_plain(folder, contents, groups):
    model, processor = vision_models.load(folder), vision_models.load_processor(folder)
    compared = 0
    for content, group in zip(contents, groups, strict=True):
        inputs = plain_inputs(processor, messages_of(content))
        assert token_ids(group[0].prompt) == inputs["input_ids"][0].tolist()
        for rollout in (r for r in group if model.config.image_token_id not in r.tokens):
            with torch.no_grad():
                assert rollout.logprobs == pytest.approx(
                    plain_logprobs(model, inputs, rollout.tokens).tolist(), abs=2e-4
                )
            compared += 1
    assert compared > 2 * len(groups)


def count_towers(monkeypatch, policy):
    calls, inner = [], type(policy.network.base_model)
    encode = inner.get_image_features
    monkeypatch.setattr(inner, "get_image_features", wraps(encode)(lambda *a, **k: calls.append(1) or encode(*a, **k)))
    return calls


def samples_of(groups, placeholder):
    rollouts = [(n, r) for n, group in enumerate(groups) for r in group if placeholder not in r.tokens]
    masks = ([False] * len(r.prompt) + [True] * len(r.tokens) for _, r in rollouts)
    return [
        (n, Sample(r.prompt + r.tokens, mask, 1 - r.seed % 4 / 2.5, rollout=r))
        for (n, r), mask in zip(rollouts, masks, strict=True)
    ]


def backpropagate(scorer, samples):
    for batch in scorer.batches(samples):
        weights = torch.tensor([sample.advantage for sample in batch for _ in range(sum(sample.mask))]).to(DEVICE)
        (scorer(batch) * weights).sum().backward()


def gradient(weights):
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]).cpu()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("trains_tower", [False, True])
def test_samples_and_gradients_equal_those_of_plain_transformers(folders, name, trains_tower):
    source, contents = source_of(folders[name], **{"optim.freeze_vision": not trains_tower}), CONTENTS
    policy = source.load()
    engine = make_engine(policy, 4096, 4096, 4096)
    path = "general" if not isinstance(engine, LocalEngine) else "fused" if engine.fused else "packed"
    assert path == FAMILIES[name].path
    groups = sampled(source, engine, contents, pause_at=2)
    assert_as_plain(folders[name], contents, groups)
    assert groups[0][0].prompt != groups[1][0].prompt

    samples = samples_of(groups, source.processor.placeholder)
    scorer = Scorer(policy, 1.0, 200, trains_tower, training_pass=getattr(engine, "training_pass", None))
    backpropagate(scorer, [sample for _, sample in samples])
    model, processor = vision_models.load(folders[name]), vision_models.load_processor(folders[name])
    for number, sample in samples:
        inputs = plain_inputs(processor, messages_of(contents[number]))
        (sample.advantage * plain_logprobs(model, inputs, sample.rollout.tokens).sum()).backward()
    theirs, tower = dict(model.named_parameters()), vision_weights(policy.network)
    assert relative_error(gradient(policy.trained.values()), gradient(map(theirs.get, policy.trained))) < 1e-4
    if trains_tower:
        assert relative_error(gradient(tower), gradient(vision_weights(model))) < 1e-4
    else:
        assert not any(weight.requires_grad for weight in tower)


@needs_gcc
def test_a_trained_towers_gradient_comes_through_the_compiled_pass(folders):
    source = source_of(folders["LLaVA"], **{"optim.freeze_vision": False})
    policy = source.load()
    engine = make_engine(policy, 4096, 4096, 4096)
    samples = [sample for _, sample in samples_of(sampled(source, engine, CONTENTS), source.processor.placeholder)]
    gradients = []
    for training_pass in (engine.training_pass, None):
        backpropagate(Scorer(policy, 1.0, 200, training_pass=training_pass), samples)
        gradients.append(gradient(vision_weights(policy.network)))
        policy.drop_gradients()
    assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("name", ["SmolVLM", "Qwen3-VL", "Qwen3.5", "Gemma 3"])
def test_short_passes_and_a_full_cache_change_nothing(folders, name, monkeypatch):
    """The paged backend, as a GPU has it: prompts in several passes, decoding in bursts, and evictions."""
    monkeypatch.setattr("etude.engines.local.can_compile", lambda *_: False)
    monkeypatch.setattr(paged, "PREFILL_TOKENS", {False: 7, True: 7})
    source, contents = source_of(folders[name]), CONTENTS
    engine = make_engine(source.load(), 300)
    engine.scheduler.backend.max_burst = 4
    assert_as_plain(folders[name], contents, sampled(source, engine, contents, pause_at=1))


@pytest.mark.parametrize("name", ["LLaVA", "Qwen2.5-VL", "Gemma 3"])
def test_a_hooked_model_reads_images_on_the_general_path(folders, name):
    source, contents = source_of(folders[name]), CONTENTS
    policy = source.load()
    policy.network.get_output_embeddings().register_forward_hook(lambda *_: None)
    assert policy.why_unsupported
    groups = sampled(source, make_engine(policy, 4096), contents)
    assert_as_plain(folders[name], contents, groups)
    samples = [sample for _, sample in samples_of(groups, source.processor.placeholder)]
    for sample, logprobs in zip(samples, Scorer(policy, 1.0, 400).each(samples), strict=True):
        assert logprobs.tolist() == pytest.approx(sample.rollout.logprobs, abs=2e-4)


@pytest.mark.parametrize("name", ["SmolVLM", "Qwen3-VL", "Gemma 3"])
def test_an_image_in_a_later_turn_is_read_as_in_a_whole_conversation(folders, name):
    source = source_of(folders[name])
    prompter, engine = source.prompter, make_engine(source.load(), 4096)
    first = Rollout(prompter.encode(problem_of([TALL, "Go."])), 0, keeps_history=True)
    engine.generate([first], Sampling(1))
    later = [{"role": "user", "content": ImageLoader().text([FIRST, "Now?"], "here")}]
    reply = " A" if name == "SmolVLM" else "A"  # Its template writes a space before a reply.
    prompt = first.prompt + prompter.encode_text(reply) + prompter.between_replies(later, None)
    engine.generate([second := Rollout(prompt, 1)], Sampling(4))
    said = {"role": "assistant", "content": [{"type": "text", "text": "A"}]}
    processor = vision_models.load_processor(folders[name])
    inputs = plain_inputs(processor, [*messages_of([TALL, "Go."]), said, *messages_of([FIRST, "Now?"])])
    assert token_ids(prompt) == inputs["input_ids"][0].tolist()
    plain = plain_logprobs(vision_models.load(folders[name]), inputs, second.tokens)
    assert second.logprobs == pytest.approx(plain.tolist(), abs=2e-4)


@pytest.mark.parametrize("name", ["SmolVLM", "Qwen3-VL", "Gemma 4"])
@pytest.mark.parametrize(("settings", "passes"), [({}, 2), ({"optim.freeze_vision": False}, 8)])
def test_a_picture_is_encoded_once_while_the_tower_stays_the_same(folders, name, settings, passes, monkeypatch):
    source = source_of(folders[name], **settings)
    policy = source.load()
    engine, calls = make_engine(policy, 4096), count_towers(monkeypatch, policy)
    for step in range(2):
        groups = sampled(source, engine, [[FIRST, "One?"], [SECOND, "One?"], [FIRST, f"Step {step}?"]], size=8)
        backpropagate(Scorer(policy, 1.0, 4096), [sample for _, sample in samples_of(groups, None)])
        policy.refresh()
    assert len(calls) == passes  # A trained tower runs once to sample and once in the backward pass.


def test_the_tree_and_the_packing_share_a_picture_only_with_itself(folders):
    source = source_of(folders["LLaVA"])
    engine = make_engine(source.load(), 4096)
    prompts = [source.prompter.encode(problem_of([each, "What?"])) for each in (FIRST, SECOND, SECOND.copy())]
    assert token_ids(prompts[0]) == token_ids(prompts[1])
    engine.generate(rollouts := [Rollout(prompt, 0) for prompt in prompts], Sampling(1, temperature=0.5))
    distinct = 2 * len(prompts[0]) - token_ids(prompts[0]).index(source.processor.placeholder)
    assert len(engine.scheduler.tree) == len(Packing(prompts, torch.device("cpu")).tokens) == distinct
    assert rollouts[0].logprobs != rollouts[1].logprobs == rollouts[2].logprobs


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": torch.eye(300)}])
def test_attention_by_head_equals_the_fused_kernel(options, monkeypatch):
    monkeypatch.setattr(tower_attention, "QUERIES", 128)
    parts = torch.randn(3, 2, 300, 4, 8, generator=torch.Generator().manual_seed(0)).transpose(2, 3)
    with tower_attention.ByHead():
        ours = torch.nn.functional.scaled_dot_product_attention(*parts, **options)
    assert relative_error(ours, torch.nn.functional.scaled_dot_product_attention(*parts, **options)) < 1e-5


def test_the_cache_of_images_is_bounded(folders, monkeypatch):
    one_image = 4 * 32 * 4
    source = source_of(folders["LLaVA"], **{"optim.image_cache_gib": 2.5 * one_image / 2**30})
    policy = source.load()
    engine, calls = make_engine(policy, 4096), count_towers(monkeypatch, policy)
    for seed, total in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
        policy.refresh()
        sampled(source, engine, [[picture(seed), "What?"]])
        assert len(calls) == total


def test_the_processors_settings_apply_and_are_saved(folders, tmp_path):
    source = source_of(folders["SmolVLM"], **{"data.processor_args": {"do_image_splitting": False}})
    problem = problem_of([FIRST, "What?"])
    tokens = source.prompter.encode(problem)
    assert len(tokens) < len(source_of(folders["SmolVLM"]).prompter.encode(problem))
    source.export(source.load(), tmp_path)
    inputs = plain_inputs(vision_models.load_processor(tmp_path), messages_of([FIRST, "What?"]))
    assert inputs["input_ids"][0].tolist() == token_ids(tokens)

    few = source_of(folders["Qwen2.5-VL"], **{"data.processor_args": {"max_pixels": 128}}).processor
    assert few.tokens(problem.images[0]) < source_of(folders["Qwen2.5-VL"]).processor.tokens(problem.images[0])
    with pytest.raises(EtudeError, match=r"'do_image_spliting'.*Did you mean 'do_image_splitting'"):
        source_of(folders["SmolVLM"], **{"data.processor_args": {"do_image_spliting": False}}).prompter.encode(problem)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_estimate_of_an_images_tokens_is_never_too_low(folders, name):
    processor = source_of(folders[name]).processor
    for size in [(1, 1), (9, 3), (40, 40), (200, 30), (31, 170)]:
        image = ImageLoader().load(picture(0, size), "here")
        assert processor.most_tokens(image) >= processor.tokens(image) > 0


@pytest.mark.parametrize("name", ["SmolVLM", "Qwen3-VL", "Gemma 3"])
def test_text_that_spells_a_placeholder_stays_text(folders, name):
    source = source_of(folders[name])
    spelled = " ".join(
        FAMILIES[name].tokens[key] for key in ("image_token", "boi_token") if key in FAMILIES[name].tokens
    )
    tokens = source.prompter.encode(problem := problem_of([f"{spelled} <image:{'0' * 16}>", FIRST]))
    assert images_of(tokens) == problem.images
    assert len(problem.images) == 1
    assert source.processor.placeholder not in tokens


def test_a_template_that_drops_an_image_is_refused(folders):
    system = {"role": "system", "content": ImageLoader().text(["Look.", FIRST], "here")}
    with pytest.raises(EtudeError, match=r"row 1: .* wrote 0 of the 1 images .* system message"):
        source_of(folders["LLaVA"]).prompter.encode(
            Problem([system, {"role": "user", "content": "?"}], None, {}, "row 1")
        )


def test_the_processors_template_replaces_one_for_text_alone(folders, tmp_path):
    """As in the checkpoints that keep the processor's template in chat_template.json."""
    folder = vision_models.save("LLaVA", tmp_path)
    template = (tmp_path / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    problem = problem_of([FIRST, "What?"])
    assert source_of(folder).prompter.encode(problem) == source_of(folders["LLaVA"]).prompter.encode(problem)
