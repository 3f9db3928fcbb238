"""The prefix tree and the pages, against lists of tokens."""

import random

import numpy as np
import pytest

from etude.engines.paged.pages import Pages
from etude.engines.prefix_tree import ROOT, PrefixTree


def sequence_of(tree, node):
    return () if node == ROOT else (*sequence_of(tree, tree.parent(node)), int(tree.keys([node])[0]))


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_holds_each_prefix_once_before_and_after_it_is_pruned(seed):
    rng, tree = random.Random(seed), PrefixTree()
    for _ in range(3):
        known = {sequence_of(tree, node) for node in range(len(tree))}
        sequences = [rng.choices(range(3), k=rng.randint(1, 12)) for _ in range(20)]
        leaves = [tree.add(sequence) for sequence in sequences]
        prefixes = [{tuple(own[:end]) for end in range(1, len(own) + 1)} for own in sequences]
        assert [list(sequence_of(tree, leaf)) for leaf in leaves] == sequences
        assert len(tree) == len(known.union(*prefixes))
        numbers = tree.keep(tree.lineage(leaves[:6]))
        assert {sequence_of(tree, node) for node in range(len(tree))} == set().union(*prefixes[:6])
        assert [tree.longest_prefix([*sequence, 9]) for sequence in sequences[:6]] == numbers[leaves[:6]].tolist()


@pytest.mark.parametrize("size", [1, 3, 8])
def test_each_sequence_reads_its_own_tokens_from_its_pages(size):
    rng, pages, cache = random.Random(size), Pages(size), np.zeros(10_000, dtype=int)
    sequences = [([], [])]  # The tokens of each, and the slots that they were first written to.
    for turn in range(60):
        starts = [rng.choice(sequences) for _ in range(rng.randint(1, 3))]
        starts = [(tokens[: (cut := rng.choice([None, rng.randint(0, 20)]))], slots[:cut]) for tokens, slots in starts]
        after, count, used = np.array([[-1, *slots][-1] for _, slots in starts]), rng.randint(1, 10), pages.used
        cost = pages.cost(after, count)
        slots, copies = pages.extend(after, count)
        assert pages.used - used == cost
        cache[slots] = new = np.random.default_rng(turn).integers(1 << 30, size=slots.shape)
        cache[copies.targets] = cache[copies.sources]
        sequences += [(a + b, c + d) for (a, c), b, d in zip(starts, new.tolist(), slots.tolist(), strict=True)]
        if turn % 10 == 9:
            sequences = sequences[:1] + rng.sample(sequences[1:], 4)
            pages.keep(np.array([slot for _, slots in sequences for slot in slots]))
        lasts, lengths = np.array([(slots[-1], len(slots)) for _, slots in sequences[1:]]).T
        for (tokens, _), table in zip(sequences[1:], pages.tables(lasts, lengths), strict=True):
            assert cache[(table[:, None] * size + np.arange(size)).ravel()[: len(tokens)]].tolist() == tokens
