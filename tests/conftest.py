import os

import jax
import numpy as np
import pytest
from support import small_engine, write_model

from jax_spec import kernels
from jax_spec.engine import saved

# Tiny models spend their time compiling, which these flags shorten.
FLAGS = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved, "folder", tmp_path_factory.getbasetemp().joinpath)
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=kernels.instruction_sets())
def isa(request):
    """Repeats a test on each instruction set that this machine has."""
    with kernels.instruction_set(request.param):
        yield request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny model")


@pytest.fixture(scope="session")
def plain(folder):
    return small_engine(folder, draft=None, prefix_caching=False)


@pytest.fixture(scope="session")
def lookup(folder):
    return small_engine(folder)
