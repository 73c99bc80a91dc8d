"""Reads the tensors of a `torch.save` archive, with neither torch nor any pickled code running."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

_STORAGES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
}


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> np.ndarray:
    """NumPy refuses a view that leaves its buffer, unless the buffer is empty."""
    if not storage.size and 0 not in shape:
        raise ValueError("a tensor has no storage")
    size = storage.itemsize
    return np.ndarray(
        shape,
        storage.dtype,
        storage.view(np.uint8),
        offset * size,
        [stride * size for stride in strides],
    )


class _TensorsOnly(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        self._archive, self._folder = archive, name.removesuffix("data.pkl")
        super().__init__(archive.open(name))

    def find_class(self, module: str, name: str) -> Any:
        """Stand-ins, made anew each time so that the pickle can alter nothing that lasts."""
        match module, name:
            case "torch", _ if name in _STORAGES:
                return name
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *args: _tensor(*args)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "collections", "OrderedDict":
                return lambda *args: collections.OrderedDict(*args)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are allowed")

    def persistent_load(self, reference: tuple[Any, ...]) -> np.ndarray:
        _, storage, key, *_ = reference
        return np.frombuffer(self._archive.read(f"{self._folder}data/{key}"), _STORAGES[storage])


def read_pickled(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            tensors = _TensorsOnly(archive).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path} is not a readable PyTorch archive: {error}") from None
    if not (
        isinstance(tensors, dict)
        and all(isinstance(k, str) and isinstance(x, np.ndarray) for k, x in tensors.items())
    ):
        raise ValueError(f"{path} must hold tensors by name, and nothing else")
    return dict(tensors)
