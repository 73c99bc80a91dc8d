"""The decoder on a mesh. Under `shard_map` each device sees a smaller decoder of its own."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jax_spec import kernels
from jax_spec.balance import Placement
from jax_spec.models import tensors
from jax_spec.models.config import Config
from jax_spec.models.decoder import Decoder
from jax_spec.models.layer import Layer
from jax_spec.models.linear import Dense

T = TypeVar("T")

ROLES = ("data", "tensor", "expert")


@dataclass(frozen=True)
class Axes:
    """A mesh, and which of its axes plays each role. One axis may be both tensor and expert."""

    mesh: Mesh
    data: str | None = None
    tensor: str | None = None
    expert: str | None = None

    @classmethod
    def of(cls, mesh: Mesh, roles: Mapping[str, str] | None, config: Config) -> "Axes":
        """By default each axis is named after its role. Refuses what does not fit the model."""
        roles = (
            {role: role for role in ROLES if role in mesh.axis_names} if roles is None else roles
        )
        if set(roles) - set(ROLES) or set(roles.values()) != set(mesh.axis_names):
            raise ValueError(
                f"axes must give each of the mesh's axes {mesh.axis_names} "
                f"a role among {ROLES}, not {dict(roles)}"
            )
        axes = cls(Mesh(mesh.devices, mesh.axis_names), **roles)
        if axes.data and axes.data in (axes.tensor, axes.expert):
            raise ValueError("the data axis cannot also be the tensor or the expert axis")
        if axes.expert and not config.experts:
            raise ValueError("the mesh has an expert axis, and the model has no experts")
        ways, sizes = axes.size(axes.tensor), {"query heads": config.q_heads}
        if axes.tensor != axes.expert:
            sizes["MLP columns"] = config.intermediate_size
        if ways % config.kv_heads:  # too few are replicated
            sizes["KV heads"] = config.kv_heads
        for name, size in sizes.items():
            if size % ways:
                raise ValueError(
                    f"a tensor axis of {ways} does not divide the model's {size} {name}"
                )
        return axes

    def size(self, axis: str | None) -> int:
        return self.mesh.shape[axis] if axis else 1

    def local(self, config: Config) -> Config:
        ways = self.size(self.tensor)
        heads = {"q_heads": config.q_heads // ways, "kv_heads": max(1, config.kv_heads // ways)}
        return replace(config, tensor_axis=self.tensor, expert_axis=self.expert, **heads)  # type: ignore[arg-type]

    def put(self, x: Any, spec: P = P()) -> Array:  # noqa: B008
        """Each device gets its own part only. Every process must pass the same values."""
        sharding = NamedSharding(self.mesh, spec)
        if isinstance(x, jax.Array) and (jax.process_count() == 1 or not x.is_fully_addressable):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    def replicate(self, tree: T) -> T:
        return jax.tree.map(self.put, tree)

    def map(self, function: Callable[..., T], in_specs: Any, out_specs: Any) -> Callable[..., T]:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


def specs_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, tree)


@dataclass(frozen=True)
class _Cut:
    """How one fused weight is shared out."""

    axes: Axes
    stacked: bool  # by expert
    axis: str | None  # that splits each matrix
    pieces: tuple[tuple[int, int], ...]  # (count, size) of the units of each fused output; or none

    @classmethod
    def of(cls, axes: Axes, config: Config, field: str) -> "_Cut":
        heads = [
            (count, config.head_size)
            for count in (config.q_heads, config.kv_heads, config.kv_heads)
        ]
        vocabulary, columns = [(config.vocab_size, 1)], [(config.intermediate_size, 1)] * 2
        pieces = {"qkv": heads, "gate_up": columns, "embedding": vocabulary, "head": vocabulary}
        stacked = bool(config.experts) and field in ("gate_up", "down")
        whole = field == "router" or (stacked and axes.tensor == axes.expert)
        return cls(axes, stacked, None if whole else axes.tensor, tuple(pieces.get(field, ())))

    @property
    def order(self) -> np.ndarray:
        """The outputs, device after device. Too few heads repeat, and so does a last token."""
        ways, shares, start = self.axes.size(self.axis), [], 0
        for count, size in self.pieces:
            each, device = -(-count // ways), np.arange(ways)[:, None]
            units = (
                np.minimum(device * each + np.arange(each), count - 1)
                if count >= ways
                else device * count // ways
            )
            shares.append(start + (units[..., None] * size + np.arange(size)).reshape(ways, -1))
            start += count * size
        return np.hstack(shares).ravel()

    def specs(self, like: Any) -> tuple[Dense, P]:
        """Of the dense weight; and of any packed one, whose parts just lie end to end."""
        lead = (self.axes.expert,) if self.stacked else ()
        matrix: Any = P(*lead, self.axis) if self.pieces else P(*lead, None, self.axis)
        bias: Any = None if like.bias is None else P(self.axis)
        return Dense(matrix, bias, like.gate), P(*lead, self.axis)

    def spread(self, whole: Dense, placement: Placement | None) -> Any:
        matrix, bias = whole.matrix, whole.bias
        if self.stacked and placement is not None:
            matrix = matrix[np.ravel(placement.slot_expert)]
        if self.pieces:
            matrix, bias = matrix[..., self.order, :], None if bias is None else bias[self.order]
        elif bias is not None:  # added by the first device alone
            bias = bias.__array_namespace__().pad(
                bias, (0, (self.axes.size(self.axis) - 1) * len(bias))
            )
        weight = jax.tree.map(self.axes.put, Dense(matrix, bias, whole.gate), self.specs(whole)[0])
        return _convert(self, weight, kernels.on_cpu_path())

    def gather(self, weight: Any, placement: Placement | None) -> Dense:
        dense = self.axes.replicate(_convert(self, weight, False))
        matrix, bias = dense.matrix, dense.bias
        if self.stacked and placement is not None:
            matrix = matrix[placement.slot_ids[placement.replica_start]]
        if self.pieces:
            _, first = np.unique(self.order, return_index=True)
            return Dense(matrix[..., first, :], None if bias is None else bias[first], dense.gate)
        return Dense(matrix, None if bias is None else bias[: matrix.shape[-2]], dense.gate)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _convert(cut: _Cut, weight: Any, pack: bool) -> Any:
    dense, packed = cut.specs(weight)
    convert = Dense.packed if pack else type(weight).dense
    return cut.axes.map(
        convert, (dense if isinstance(weight, Dense) else packed,), packed if pack else dense
    )(weight)


def shard(
    axes: Axes,
    config: Config,
    params: tensors.Params,
    max_len: int,
    placements: Placement | None = None,
) -> Decoder:
    """Like `Decoder.build`. With an expert axis, `placements` is a stack with one per layer."""
    groups = tensors.decoder_parts(config)
    tensors.check_params(tensors.all_shapes(groups), params)

    def assemble(parts: tensors.Parts, placement: Placement | None) -> dict[str, Any]:
        found = {name: params[name] for name in tensors.all_shapes([parts])}
        found |= {name: axes.put(x) for name, x in found.items() if isinstance(x, jax.Array)}
        fused = {field: part.fuse(found, config.dtype) for field, part in parts.items()}
        return {
            field: _Cut.of(axes, config, field).spread(x, placement)
            if isinstance(x, Dense)
            else axes.put(x).copy()
            for field, x in fused.items()
        }

    each = [None] * config.layers if placements is None else placements
    layers = tuple(
        Layer(**assemble(parts, one), placement=axes.replicate(one))
        for parts, one in zip(groups[1:], each, strict=True)
    )
    rotations = axes.replicate(tuple(rope.table(max_len) for rope in config.ropes))
    return Decoder(axes.local(config), layers, rotations, **assemble(groups[0], None))  # type: ignore[arg-type]


def gather(axes: Axes, config: Config, model: Decoder) -> dict[str, Array]:
    """Like `Decoder.params`, as arrays that are replicated over the mesh."""
    found: dict[str, Array] = {}
    for parts, owner in zip(tensors.decoder_parts(config), (model, *model.layers), strict=True):
        fields, placement = dict(vars(owner)), getattr(owner, "placement", None)
        fields |= {
            name: _Cut.of(axes, config, name).gather(fields[name], placement)
            for name in parts
            if not isinstance(fields[name], jax.Array)
        }
        found |= tensors.export(parts, fields, config.dtype)
    return found
