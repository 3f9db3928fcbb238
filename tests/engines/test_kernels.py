import shutil
from pathlib import Path

import pytest
import torch
from test_engine import assert_agree
from tiny_models import make_model, needs_gcc

import etude
from etude.engines import kernels, make_engine
from etude.models.adapters import add_lora
from etude.models.policy import Policy
from etude.types import Rollout, Sampling


@needs_gcc
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (7, 70, 3), (50, 576, 256), (13, 1163, 515), (0, 8, 8), (5, 8, 0)]
)
def test_the_backward_product_equals_its_definition(m, n, k, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(kernels, "outruns_blas", lambda: True)
    torch.manual_seed(0)
    right, total = torch.randn(k, n), torch.randn(m, n)
    for left in (torch.randn(m, k), torch.randn(k, m + 3)[:, 3:].T):
        expected = (left.double() @ right.double()).float()
        torch.testing.assert_close(kernels.matmul(left, right), expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(kernels.matmul(left, right, total.clone()), total + expected, atol=2e-4, rtol=0)


@needs_gcc
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
@pytest.mark.parametrize(("rank", "threads"), [(0, 1), (2, 1), (7, 3), (100, 1)])
def test_the_compiled_stack_equals_a_plain_pass(name, rank, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model = make_model(name).cpu()
    if rank:
        model = add_lora(model, rank, None, [], seed=0)
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                weight.data.normal_(std=0.05)
    policy = Policy(model, torch.float32, frozenset([3]))
    engine = make_engine(policy, 10_000)
    assert engine.training_pass
    prompts = [list(range(5, 6 + length)) for length in range(20)]
    rollouts = [Rollout(prompts[seed // 7], seed) for seed in range(140)]  # More rows than one product takes.
    engine.generate(rollouts, Sampling(12))
    assert_agree(policy, rollouts[::9], temperature=1)


@pytest.mark.parametrize("name", ["opt", "phi3"])
def test_a_models_own_linear_layers_decode_through_the_product_and_are_put_back(name, monkeypatch):
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 0)
    seen, project = set(), kernels.project
    monkeypatch.setattr(kernels, "project", lambda *given: seen.add(given[1]) or project(*given))
    policy = Policy(make_model(name).cpu(), torch.float32, frozenset([3]))
    code, rollouts = policy.current_code(), [Rollout([5, 6, 7], seed) for seed in range(4)]
    make_engine(policy, 1000).generate(rollouts, Sampling(6))
    assert_agree(policy, rollouts, temperature=1)
    assert seen == {each.weight for each in policy.model.base_model.modules() if isinstance(each, torch.nn.Linear)}
    assert policy.current_code() == code


@needs_gcc
def test_a_product_in_bf16_sums_exactly_rounded_inputs_and_gives_a_row_the_same_bits_in_any_batch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    for outputs, width in ((5, 3), (12, 1), (13, 34), (131, 63), (25, 5000)):
        inputs, weight = torch.randn(70, width), torch.randn(outputs, width).bfloat16()
        whole, expected = kernels.product(inputs, weight), inputs.bfloat16().double() @ weight.double().T
        torch.testing.assert_close(whole, expected.float(), atol=1e-3, rtol=1e-5)
        for rows in (slice(3, 4), slice(5, 22), slice(30, 63)):
            assert torch.equal(kernels.product(inputs[rows], weight), whole[rows])


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("threads", [1, 3])
def test_every_edge_of_the_tiling_equals_a_plain_product(compiled, threads, monkeypatch):
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    if not compiled:
        monkeypatch.setattr(kernels, "library", lambda _: None)
    torch.manual_seed(0)
    for rows in (1, 2, 3, 4, 5, 6, 7, 17, 49, 128, 129):
        for outputs, width in ((5, 3), (6, 1), (7, 33), (131, 64), (13, 5000)):
            inputs, weight, bias = torch.randn(width, rows).T, torch.randn(outputs, width), torch.randn(outputs)
            expected = (inputs.double() @ weight.double().T + bias).float()
            torch.testing.assert_close(kernels.project(inputs, weight, bias), expected, atol=1e-3, rtol=1e-4)


@needs_gcc
@pytest.mark.parametrize("asked", [False, True])
def test_a_run_without_the_kernels_says_so_unless_that_was_asked_for(asked, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "library", lambda _: None)
    monkeypatch.setenv("ETUDE_NO_KERNEL", "1" * asked)
    etude.train(model="tiny", data=[{"prompt": "1", "answer": "1"}], steps=1, rollout={"problems": 1, "max_tokens": 2})
    assert ("gcc is missing" in capsys.readouterr().err) != asked


@needs_gcc
def test_the_kernels_are_compiled_again_only_when_their_source_or_flags_change(monkeypatch):
    def answer():
        return kernels._compiled(shutil.which("gcc"), torch.float32).answer()

    def kept():
        return {file: file.stat().st_ino for file in Path("own/kernels").glob("*.so")}

    monkeypatch.setenv("ETUDE_CACHE", "own")
    monkeypatch.setattr(kernels, "SOURCES", Path.cwd())
    Path("kernels.c").write_text('#include "part.h"\nint answer(void) { return PART + MORE; }')
    Path("part.h").write_text("enum { PART = 1, MORE };")
    assert answer() == 3
    first = kept()
    assert (answer(), kept(), len(first)) == (3, first, 1)
    Path("part.h").write_text("#ifndef MORE\n#define MORE 0\n#endif\nenum { PART = 5 };")
    assert answer() == 5
    monkeypatch.setattr(kernels, "FLAGS", [*kernels.FLAGS, "-DMORE=10"])
    assert (answer(), len(kept())) == (15, 3)
    monkeypatch.setenv("ETUDE_CACHE", "part.h")  # No folder can be made there.
    assert answer() == 15
