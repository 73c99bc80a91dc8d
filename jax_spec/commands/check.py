"""`jax-spec check`: compares each native kernel with its plain-JAX definition, on this device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_spec import kernels, ragged
from jax_spec.kernels import (
    atoms,
    attention,
    cache,
    experts,
    linear,
    native,
    norm,
    outputs,
    sampling,
    select,
    slim,
)
from jax_spec.kernels.penalties import penalize
from jax_spec.ragged.cache import BLOCK, Q_BLOCK
from jax_spec.tree import packed_masks


@dataclass(frozen=True)
class Case:
    """A call whose results are specified in full."""

    kernel: Any
    operands: Sequence[Any]
    statics: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 1e-5

    def __call__(self) -> Any:
        return self.kernel(*self.operands, **self.statics)

    def is_native(self) -> bool:
        return f"@{native.PREFIX}" in self.kernel.lower(*self.operands, **self.statics).as_text()

    def agrees(self, results: Any = None) -> bool:
        """Whether these results, by default the handler's, are the definition's."""
        ours = self() if results is None else results
        with kernels.definitions():
            pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(self()), strict=True)
        return all(
            np.allclose(np.asarray(a, float), np.asarray(b, float), 0, self.tolerance)
            for a, b in pairs
        )


def attention_case(
    rng: np.random.Generator,
    sequences: Sequence[tuple[int, int, int]],
    dtype: DTypeLike = jnp.bfloat16,
    heads: tuple[int, int, int] = (8, 2, 128),
    **statics: float,
) -> Case:
    """Each sequence is (cached tokens, chunk, tree nodes); `heads` is (queries, KV, their size)."""
    (q_heads, kv_heads, size), (seen, chunks, nodes) = heads, np.array(sequences, np.int32).T
    n, width, most = len(seen), -(-(seen + chunks + nodes).max() // BLOCK), max(1, nodes.max())
    tables = rng.permutation(n * width).reshape(n, width).astype(np.int32)
    stale = np.empty((n * width, BLOCK), bool)
    stale[tables] = (
        np.arange(width * BLOCK).reshape(-1, BLOCK) >= (seen + chunks + nodes)[:, None, None]
    )
    keys, values = (
        np.where(
            stale[:, None, :, None], np.nan, rng.standard_normal((2, n * width, *shape), np.float32)
        ).astype(dtype)
        for shape in cache.page_shapes(kv_heads, size, dtype)
    )
    parents = np.maximum(np.arange(most) - rng.integers(1, 7, most), 0)
    tree = np.asarray(jax.jit(packed_masks)(np.array([[-1, *parents[1:]]], np.int32)))[0]
    prefix = [s + min(j, c) for s, c, t in sequences for j in range(c + t)]
    masks = tree[[max(j - c, 0) for _, c, t in sequences for j in range(c + t)]]
    count = int((-(-(chunks + nodes) // Q_BLOCK)).sum())
    cut = ragged.build_atoms(chunks + nodes, seen, q_block=Q_BLOCK, kv_block=BLOCK, max_atoms=count)
    queries = rng.standard_normal((len(prefix), q_heads * size), np.float32)
    layout = cut.seq, cut.q_start, cut.q_len, cut.total_extent, np.array(prefix, np.int32), masks
    return Case(
        attention.attend,
        (queries, keys, values, tables, *layout, np.int32(1)),
        {"q_heads": q_heads, "q_block": Q_BLOCK, "scale": size**-0.5, **statics},
        # Weights are off by half an ulp of the dtype on each side, and average values of up to 4.
        max(4 * float(jnp.finfo(dtype).eps), 1e-5),
    )


def cases() -> Iterator[Case]:
    rng, n, vocab = np.random.default_rng(0), 6, 3001

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def below(limit: int, *shape: int) -> np.ndarray:
        return rng.integers(limit, size=shape, dtype=np.int32)

    def cycle(*values: float) -> np.ndarray:
        return np.resize(np.array(values, np.float32), n)

    rows, live, count = rng.permutation(n).astype(np.int32), np.ones(n, bool), np.int32(n)
    ids, lengths, logits = below(9, n, 30), 4 + below(26, n), 3 * normal(n, vocab)
    yield Case(
        atoms.build_atoms,
        (below(14, 150), below(99, 150)),
        {"q_block": 4, "kv_block": 8, "max_atoms": 400},
    )
    yield Case(outputs.copy_next_step_ids, (ids, lengths, rows, below(5, n)), {"max_new": 4})
    yield Case(
        outputs.transpose_log_probs, (normal(n, 30), normal(30, n), lengths, rows, below(5, n))
    )

    keys, values = (
        normal(2, n, *shape).astype(jnp.bfloat16)
        for shape in cache.page_shapes(2, 16, jnp.bfloat16)
    )
    path = np.array([[0, 2, 7, 19], [0, 1, 5, -1]], np.int32)
    yield Case(cache.compact_cache, (values, rows.reshape(2, -1), lengths[:2], path))
    qkv = normal(n, 8 * 16), normal(n, 2, 8) / 3, 13 * rows, None, np.int32(1)
    yield Case(cache.append_kv, (keys, values, *qkv), {"q_heads": 4}, 2**-5)  # an ulp of up to 8
    yield attention_case(rng, [(0, 30, 0), (290, 1, 0), (71, 2, 40)])

    panels = linear.pack((normal(70, 48) / 7).astype(jnp.bfloat16), linear.Gate.NONE)
    yield (slimming := Case(slim.slim, (panels.at[1, 2, 3].multiply(1e-6),)))
    for matrix in (panels, None, None), slimming()[:3]:
        operands = normal(n, 48), *matrix, None, normal(n, 70), count
        yield Case(linear.linear, operands, {"features": 70})
        yield Case(linear.embed, (*matrix, below(70, n), count), {"features": 48})
    yield Case(norm.rms_norm, (normal(n, 48), normal(48), rows, None, count), {"eps": 1e-6})

    groups, stacked = below(2, n, 3), jax.vmap(slim.slim)(jnp.stack([panels, -panels]))[:3]
    yield Case(experts.choose_experts, (normal(n, 9), count), {"k": 3, "renormalize": True})
    yield Case(
        experts.grouped_linear, (normal(n, 3, 48), *stacked, groups, count), {"features": 70}
    )
    yield Case(experts.mix_experts, (normal(n, 3, 48), normal(n, 3), None, count), {"scale": 1.0})

    history = ids, rows, lengths, lengths // 3, cycle(1, 1.5), cycle(0, 0, 0.5), cycle(0.25), rows
    yield Case(
        penalize, (logits, rows, *history, below(vocab, n, 1), normal(n, 1)), {"vocab_size": vocab}
    )
    cuts = np.array([0, 0, 50, 50, 900, 0], np.int32), cycle(0.9, 1), cycle(0, 0.05, 0)
    yield Case(sampling.truncate, (logits, live, cycle(0.7, 3, 1), *cuts))
    yield Case(sampling.draw, (logits, live, rows == 0, below(2**31, n, 2).astype(np.uint32)))
    yield Case(select.log_sum_exp, (logits, rows), {"vocab_size": vocab - 3})
    yield Case(select.top_k, (logits, rows), {"k": 8, "vocab_size": vocab - 3})


def run() -> None:
    """Raises a `RuntimeError` if a kernel disagrees with its definition."""
    print(f"JAX {jax.__version__} on {jax.default_backend()}: {jax.devices()[0].device_kind}")
    print(f"CPU kernels: {native.cpu.instruction_set()}, {native.cpu.thread_count()} threads")
    print(
        f"CUDA kernels: {'built' if 'CUDA' in native.HANDLERS else 'not built, for lack of nvcc'}"
    )
    wrong = []
    for case in cases():
        with kernels.experimental(False):
            name, kind = case.kernel.__name__, "native" if case.is_native() else "experimental"
        with kernels.experimental():
            if not case.is_native():
                print(f"{name:22}plain JAX")
            elif case.agrees():
                print(f"{name:22}{kind}, agrees with its definition")
            else:
                print(f"{name:22}{kind}, DIFFERS from its definition")
                wrong.append(name)
    if wrong:
        raise RuntimeError(f"these kernels differ from their definitions: {', '.join(wrong)}")
