import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import lineage

from jax_spec import ragged
from jax_spec.tree import (
    Candidates,
    Choices,
    Source,
    Tree,
    TreeBuffers,
    grow,
    packed_masks,
    paths,
    position_offsets,
    render,
)


def texts(tree, row=0):
    tokens, parents = np.asarray(tree.tokens[row]), np.asarray(tree.parents[row])
    return [tuple(tokens[lineage(parents, node)[1:]].tolist()) for node in range(tree.sizes[row])]


@pytest.mark.parametrize("size", [1, 7, 33, 100])
def test_masks_offsets_and_paths_follow_the_parents(rng, size):
    parents = np.int32([[-1, *(rng.integers(j) for j in range(1, size))], np.arange(size) - 1])
    masks = packed_masks(parents)
    offsets = position_offsets(masks)
    leaf_paths = np.asarray(jax.jit(paths, static_argnums=1)(parents, size))
    for row, tree in enumerate(parents):
        lineages = [lineage(tree, node) for node in range(size)]
        bits = np.unpackbits(np.asarray(masks[row]).view(np.uint8), 1, bitorder="little")
        assert [np.flatnonzero(mask).tolist() for mask in bits] == lineages
        assert offsets[row].tolist() == [len(nodes) - 1 for nodes in lineages]
        found = [path[path >= 0].tolist() for path in leaf_paths[row] if path[0] >= 0]
        assert found == sorted(nodes for nodes in lineages if nodes[-1] not in tree)


def test_choices_are_numbered_breadth_first():
    choices = Choices.of([[0, 0], [1], [0]])
    assert (choices.parents, choices.top_ks, choices.width) == ([-1, 0, 0, 1], [2, 1], 2)


@pytest.mark.parametrize("choices", [[], [[0], [0]], [[0, 1]], [[-1]], [[]]])
def test_malformed_choices_are_refused(choices):
    with pytest.raises(ValueError, match="choice"):
        Choices.of(choices)


def bigram_source(table):
    def expand(carry, frontier):
        probs, tokens = jax.lax.top_k(jnp.asarray(table)[frontier.recent[..., -1]], 4)
        return carry, Candidates.of(tokens, probs, Source.MODEL)

    return expand


@pytest.mark.parametrize("nodes", [2, 20, 70])
def test_a_wide_frontier_finds_what_best_first_search_does(rng, nodes):
    table = np.float32(rng.dirichlet(np.full(9, 0.3), 9))
    _, tree = grow(
        bigram_source(table),
        (),
        jnp.array([[3], [3]]),
        jnp.array([True, False]),
        nodes=nodes,
        depth=12,
        width=nodes,
        fanout=4,
    )
    heap, best = [(-1.0, ())], []
    while len(best) < nodes:
        score, text = heapq.heappop(heap)
        best.append(-score)
        row = table[(3, *text)[-1]]
        for token in np.argsort(-row)[: 4 * (len(text) < 12)]:
            heapq.heappush(heap, (score * row[token], (*text, token)))
    np.testing.assert_allclose(tree.probs[0], best, rtol=1e-5)
    np.testing.assert_allclose(
        [table[(3, *text)[:-1], text].prod() if text else 1 for text in texts(tree)],
        best,
        rtol=1e-5,
    )
    assert tree.sizes.tolist() == [nodes, 1]


def test_certain_children_still_come_after_their_parents():
    table = np.roll(np.eye(5, dtype=np.float32), 1, 1)
    _, tree = grow(
        bigram_source(table),
        (),
        jnp.array([[0]]),
        jnp.array([True]),
        nodes=4,
        depth=6,
        width=2,
        fanout=4,
    )
    assert texts(tree) == [(), (1,), (1, 2), (1, 2, 3)]


def test_a_static_tree_honours_its_ranks(rng):
    table = np.float32(rng.dirichlet(np.ones(9), 9))
    choices = Choices.of([[0], [2], [0, 0], [0, 3], [2, 1], [2, 1, 0]])
    start = (), jnp.zeros((1, 3), jnp.int32)
    _, tree = grow(
        choices.impose(bigram_source(table)),
        start,
        jnp.array([[3]]),
        jnp.array([True]),
        nodes=7,
        depth=3,
        width=3,
        fanout=4,
    )

    def follow(token, ranks):
        return (
            (child := np.argsort(-table[token])[ranks[0]], *follow(child, ranks[1:]))
            if ranks
            else ()
        )

    assert texts(tree) == [follow(3, ranks) for ranks in choices.nodes]
    assert tree.parents[0].tolist() == choices.parents


def test_buffers_pack_by_slot_and_cut_malformed_trees():
    tokens = jnp.array([[0, 5, 6, 7], [0, 5, 99, 7], [0, 5, 6, 7]])
    parents = jnp.array([[-1, 0, 0, 1], [-1, 0, 0, 1], [-1, 0, 3, 0]])
    buffers = TreeBuffers.init(5, 6).unpack(
        jnp.array([4, 1, 2]), Tree.of(tokens, parents), vocab_size=10
    )
    assert buffers.tree.sizes.tolist() == [1, 2, 2, 1, 4]
    rows = buffers.pack(jnp.array([1, 4]), jnp.array([False, True]))
    assert rows.tree.sizes.tolist() == [1, 4]
    assert (rows.masks[1, :4, 0].tolist(), rows.offsets[1, :4].tolist()) == (
        [1, 3, 5, 11],
        [0, 1, 1, 2],
    )


def test_a_tree_prints_with_its_accepted_path():
    tree = Tree.of(
        jnp.array([[0, 1, 2, 3]]), jnp.array([[-1, 0, 0, 1]]), jnp.array([[1, 0.5, 0.25, 0.4]])
    )
    assert render(tree, path=[0, 1, -1], spell="_ab\n".__getitem__).splitlines() == [
        "* root",
        "├─ * 'a' 0.50",
        "│  └─ '\\n' 0.40",
        "└─ 'b' 0.25",
    ]


def test_every_request_gets_a_row_before_prompts_fill_the_rest():
    assert ragged.split_fuse(jnp.array([9, 1, 0, 20, 5, 1]), 16).tolist() == [9, 1, 0, 4, 1, 1]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [([1.0], [3, 1]), ([1, 1, 1, 1, 1, 1.5, 2], [1, 1]), ([0, 1, 2, 3, 4, 5, 6], [0, 0])],
)
def test_drafts_are_kept_while_they_raise_the_rate(seconds, expected):
    probs = jnp.array([[0.9, 0.3, 1e-9], [0.5, 0, 0.4]])
    assert (
        ragged.worthwhile_drafts(probs, jnp.int32(2), jnp.float32(seconds), 8).tolist() == expected
    )
