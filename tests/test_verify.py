import collections
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from support import assert_frequencies, log_softmax

from jax_spec import SamplingParams, decode, speculate, verify
from jax_spec.drafters import DraftModel, Lookup, NoDraft
from jax_spec.kernels import noise
from jax_spec.pytree import pytree, take
from jax_spec.tree import Tree

P, Q = [0.5, 0.3, 0.15, 0.05, 0.0], [0.05, 0.0, 0.25, 0.4, 0.3]


@pytest.mark.parametrize("rule", [verify.walk, verify.rejection], ids=["walk", "rejection"])
@pytest.mark.parametrize(
    ("q", "drawn", "guesses"), [(Q, 1, []), (Q, 3, [0, 3]), (P, 2, []), (Q, 0, [4, 1, 1])]
)
def test_exact_rules_have_no_bias(rule, q, drawn, guesses):
    assert verify.bias(rule, P, q, drawn=drawn, guesses=guesses) < 1e-6


def test_enumeration_exposes_rules_that_are_not_exact():
    def forgets_earlier_siblings(p, children, settings):
        apart = jnp.arange(len(children.tokens))
        independent = replace(
            children, drawn_from=apart, table=jnp.tile(children.table, (len(apart), 1))
        )
        return verify.rejection.reweigh(p, independent, settings)

    assert (
        verify.bias(verify.Rule(forgets_earlier_siblings), [0.1, 0.4, 0.3, 0.1, 0.1], Q, drawn=3)
        > 0.01
    )
    assert verify.bias(verify.typical, P, Q) == pytest.approx(0.05)


@pytest.mark.parametrize(("rule", "shown"), [(verify.walk, True), (verify.rejection, False)])
def test_only_a_rule_that_ignores_the_children_shows_drafters_its_noise(rule, shown):
    @pytree
    class Spy(NoDraft):
        def init(self, sizes):
            return jnp.zeros((1, 3))

        def commit(self, state, verdict, context):
            return context.noise(0, jnp.arange(3)[None])

    @jax.jit
    def seen():
        limits, model = decode.Limits(vocab_size=3, max_len=4), toy.toy(3)
        text = decode.setup(
            decode.init(1, limits), [0], decode.prepare(limits, [[1]], SamplingParams())
        )
        return speculate.step(model, Spy(), speculate.init(model, Spy(), text, rule=rule))[0].draft

    assert seen().all() == shown


def test_typical_acceptance_uses_each_requests_threshold_and_alpha():
    limits = decode.Limits(vocab_size=4, max_len=2, logit_bias=0, bad_words=0)
    probs = np.array([0.4, 0.3, 0.2, 0.1])
    params = [
        SamplingParams(seed=0, posterior_threshold=t, posterior_alpha=a)
        for t, a in [(0.09, None), (0.15, 1), (0.99, 1)]
    ]
    requests = decode.prepare(limits, [[0]] * 1800, params * 600, samples=range(1800))
    slots = np.arange(1800, dtype=np.int32)

    @jax.jit
    def tokens():
        state = decode.setup(decode.init(1800, limits), slots, requests)
        return verify.accept(
            verify.typical, state, jnp.log(probs)[None], slots, 0 * slots, Tree.roots(1800, 1)
        )[1].tokens

    for samples, kept in zip(
        np.reshape(tokens(), (600, 3)).T, [4, 3, 2], strict=True
    ):  # exp(-entropy) is 0.278
        assert_frequencies(samples, np.where(np.arange(4) < kept, probs / probs[:kept].sum(), 0))


def test_rejection_sampling_is_exact_through_the_real_tree_builder(monkeypatch):
    """Enumerates every order in which the three expanded nodes can draw from three tokens."""
    model, rough, prompt = toy.toy(3), toy.toy(3, noise=0.4), [0, 1, 0, 2, 2, 0, 1]
    drafter = DraftModel(
        model=rough,
        lookup=Lookup(depth=3, table_size=256),
        choices=None,
        levels=2,
        width=2,
        children=2,
    )
    orders = np.array(list(itertools.product(itertools.permutations(range(3)), repeat=3)))
    n, limits = len(orders), decode.Limits(vocab_size=3, max_len=14, logit_bias=0, bad_words=0)

    # Noise that forces each row's draws: `fold` passes the entry on to `gumbel`.
    fold, forced = noise.fold, jnp.float32(-100 * orders.argsort(-1))
    monkeypatch.setattr(
        noise, "fold", lambda keys, entries: entries[0] if keys.ndim == 3 else fold(keys, entries)
    )
    gumbel = noise.gumbel
    monkeypatch.setattr(
        noise,
        "gumbel",
        lambda keys, tokens: forced[:, keys] if keys.ndim == 1 else gumbel(keys, tokens),
    )

    @jax.jit
    def draft():
        text = decode.setup(
            decode.init(n, limits),
            np.arange(n),
            decode.prepare(limits, [prompt] * n, SamplingParams(seed=0, max_tokens=6)),
        )
        state = speculate.init(model, drafter, text, tree_size=5, rule=verify.rejection)
        return speculate.step(model, drafter, state, rows=n * 16)[0]

    state = jax.device_get(draft())
    table, settings = state.draft.workspace.probs, take(state.decode.settings, jnp.int32(0))
    text = state.decode.ids[0, : len(prompt) + 1].tolist()
    reweigh = jax.jit(verify.rejection.reweigh)

    def target(before):
        return np.exp(log_softmax(toy.next_logits(model, [*text, *before])))

    totals, shapes = collections.Counter(), set()
    for row, (tokens, parents, drawn_from) in enumerate(
        zip(
            state.trees.tree.tokens,
            state.trees.tree.parents,
            state.trees.tree.drawn_from,
            strict=True,
        )
    ):
        chance = 1.0
        for slot, order in zip(state.draft.held[row], orders[row], strict=True):
            q = np.float64(table[slot][order]) if slot >= 0 else np.ones(3)
            chance *= (q / q[::-1].cumsum()[::-1]).prod()
        shapes.add(tuple(parents))
        for output in itertools.product(range(3), repeat=3):
            node, mass = 0, chance
            for i, token in enumerate(output):
                kids = np.flatnonzero(parents == node) if node is not None else np.array([], int)
                padded = np.resize(kids, 5)
                children = verify.Children(
                    np.int32(len(kids)), tokens[padded], drawn_from[padded], table
                )
                mass *= np.asarray(reweigh(np.float32(target(output[:i])), children, settings))[
                    token
                ]
                node = next((kid for kid in kids if tokens[kid] == token), None)
            totals[output] += mass
    assert len(shapes) > 1  # the draws did change which nodes were kept
    assert (state.trees.tree.drawn_from[:, 1:] < 0).any()  # and lookup took part
    for output, total in totals.items():
        assert total == pytest.approx(
            np.prod([target(output[:i])[token] for i, token in enumerate(output)]), abs=1e-6
        )
