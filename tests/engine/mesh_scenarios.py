"""What test_mesh.py runs in processes of their own, since a process fixes its devices at the start.

python mesh_scenarios.py SCENARIO FOLDER [PORT RANK]
"""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import no_compilation, random_prompts, tiny

from jax_spec import Engine, SamplingParams, balance

MOE = {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}
COMMON = {"torch_dtype": "float32", "num_hidden_layers": 2, "vocab_size": 263}
SIZES = {"slots": 3, "token_budget": 24, "tree_size": 5}
PROMPTS = random_prompts(np.random.default_rng(0), 6, longest=40)
PARAMS = [
    SamplingParams(temperature=0, max_tokens=20, repetition_penalty=1.1),
    SamplingParams(seed=1, temperature=0.7, top_k=9, max_tokens=12, n=2),
] * 3
RESTLESS = balance.Schedule(layers_per_step=1, warm_up=2, rest=1, delay=1)


def mesh(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes))


def assert_close(ours, theirs):
    assert [out.token_ids for out in ours] == [out.token_ids for out in theirs]
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-4)


def dense(folder):
    """Data and tensor parallel, with biases, too few KV heads, and an odd vocabulary."""
    config, params = tiny(attention_bias=True, mlp_bias=True, **COMMON)
    alone = Engine(config, params, draft=None, **SIZES)
    engine = Engine(
        config,
        tiny(1, attention_bias=True, mlp_bias=True, **COMMON)[1],
        mesh=mesh(dp=2, tp=4),
        axes={"data": "dp", "tensor": "tp"},
        **SIZES,
    )
    engine.update_weights(jax.device_put(params))
    jax.tree.map(np.testing.assert_array_equal, engine.params, params)
    panels = engine.model.layers[0].gate_up.panels
    assert {shard.data.nbytes for shard in panels.addressable_shards} == {panels.nbytes // 4}

    requests = [
        engine.add(prompt, one) for prompt, one in zip(PROMPTS[:2] * 2, PARAMS, strict=False)
    ]
    assert [request.replica for request in requests] == [0, 1, 0, 1]
    assert_close(engine.generate(PROMPTS, PARAMS), alone.generate(PROMPTS, PARAMS))
    assert engine.stats.accepted.any()
    search = SamplingParams(num_beams=3, max_tokens=20)
    assert_close(engine.generate(PROMPTS[:2], search), alone.generate(PROMPTS[:2], search))
    np.testing.assert_allclose(
        *(np.concatenate(each.score(PROMPTS)) for each in (engine, alone)), atol=1e-4
    )

    for sizes, message in [
        ({"tensor": 8}, "4 query heads"),
        ({"expert": 8}, "no experts"),
        ({"x": 8}, "a role"),
    ]:
        with pytest.raises(ValueError, match=message):
            Engine(config, params, mesh=mesh(**sizes))


def experts(folder):
    """All three roles at once. Moving experts in mid-generation changes no bit."""
    config, params = tiny(**MOE, **COMMON)
    skewed = balance.Placement.of([[[0, 0, 0, 0, 1], [1, 2, 3, 4, 5]]] * 2, 6)
    engine = Engine(
        config,
        params,
        mesh=mesh(data=2, tensor=2, expert=2),
        balance={"placement": skewed, "schedule": balance.Schedule(1, 40, 1, 1)},
        **SIZES,
    )

    def generate():
        requests = [engine.add(prompt, one) for prompt, one in zip(PROMPTS, PARAMS, strict=True)]
        while engine.busy:
            engine.step()
        return [out for request in requests for out in request.completions]

    before, uneven = generate(), engine.balancedness.combined
    assert not balance.moves(skewed, engine.placement).any()
    during = generate()
    while not balance.moves(skewed, engine.placement).all():
        assert engine.stats.prompt_tokens < 3000
        during = generate()
    assert engine.balancedness.combined > max(uneven, 0.85)
    with no_compilation():
        after = generate()
    for again in during, after:
        assert [(out.token_ids, out.logprobs) for out in again] == [
            (out.token_ids, out.logprobs) for out in before
        ]
    jax.tree.map(np.testing.assert_array_equal, engine.params, params)

    alone = Engine(config, params, draft=None, prefix_caching=False, **SIZES)
    assert_close(before, expected := alone.generate(PROMPTS, PARAMS))
    rows = sum(len(out.prompt_token_ids + out.token_ids) - 1 for out in expected)
    assert alone.stats.expert_counts.sum(1).tolist() == [2 * rows] * 2  # padding never counts


def processes(folder):
    """One axis that is both tensor and expert, across two processes. Then one of them dies."""
    config, params = tiny(**MOE, **COMMON)
    axes = {"data": "data", "tensor": "model", "expert": "model"}
    options = {"slots_per_rank": 4, "schedule": RESTLESS}
    engine = Engine(
        config,
        params,
        mesh=mesh(model=2, data=2),
        axes=axes,
        balance=options,
        **SIZES | {"tree_size": None},
    )
    start = engine.placement
    assert_close(
        engine.generate(PROMPTS, PARAMS),
        Engine(config, params, draft=None, **SIZES).generate(PROMPTS, PARAMS),
    )
    assert balance.moves(start, engine.placement).any()
    engine.update_weights(engine.params)
    unseeded = [out.token_ids for out in engine.generate(PROMPTS[:2])]
    (folder / f"{jax.process_index()}.txt").write_text(
        repr((unseeded, engine.placement.slot_expert.tolist()))
    )
    engine.generate(PROMPTS[:1])
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    engine.generate(PROMPTS)


if __name__ == "__main__":
    scenario, folder, *peer = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2 if peer else 8)
    if peer:
        jax.distributed.initialize(
            f"127.0.0.1:{peer[0]}",
            2,
            int(peer[1]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{peer[0]}",
            heartbeat_timeout_seconds=20,
            shutdown_timeout_seconds=2,
        )
    globals()[scenario](Path(folder))
