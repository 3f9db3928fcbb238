"""The states that `guided` and `pcl` stored before they shared the curator's model of success."""

import pytest
import torch
from helpers import make_curriculum

from etude.algorithms.curricula.mixture import Mixture
from etude.algorithms.curricula.networks import EmbeddingHead, hashed_counts
from etude.config import load_config
from etude.runs.upgrade.states import upgraded_states
from etude.types import Problem, state_under

BANK = [Problem("1" * length, None, {}, "") for length in range(1, 200)]
TEXTS = ["1", "1" * 50]


@pytest.mark.parametrize("is_mixed", [False, True], ids=["one source", "weighted sources"])
@pytest.mark.parametrize("use", ["guided", "pcl"])
def test_pcl_keeps_its_network_and_guided_its_place_in_the_bank(use, is_mixed):
    network = EmbeddingHead(hashed_counts, 0.01, seed=0)
    network.train(TEXTS, [lambda scores: scores[0] - scores[1]])
    stored = network.state() | {"steps": 7, "draws": 7, "recent": [[0.5, 0, 1]], "length_votes": [0, 0]}
    stored |= {"passes": 0, "position": 56, "sums": {}} if use == "guided" else {}
    curriculum = whole = make_curriculum(load_config({"curriculum.use": use}), BANK)
    if is_mixed:
        whole = Mixture({"a": curriculum}, {"a": 1})
        stored = {"drawn": {"a": 56}} | {f"a/{key}": value for key, value in stored.items()}
    manifest = {"upgraded": {}, "settings": {"curriculum.use": use}}
    states = upgraded_states(manifest, {"tally": {"step": 7}, "curriculum": stored}, {"curriculum": whole.state()})
    whole.restore(states["curriculum"])
    assert curriculum.steps == 7
    if use == "pcl":
        assert torch.equal(curriculum.success.logits(TEXTS), network.scores(TEXTS))
    else:
        assert not curriculum.success.logits(TEXTS).any()
        assert state_under(curriculum.state(), "control")["position"] == 56
