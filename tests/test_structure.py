"""Rules about the source tree itself."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "pytree",
    "kernels",
    "workspace",
    "tree",
    "decode",
    "ragged",
    "balance",
    "models",
    "verify",
    "drafters",
    "speculate",
    "checks",
    "engine",
    "training",
    "commands",
    "cli",
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jax_spec"):
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_above_it(layer):
    package = ROOT / "jax_spec"
    used = {
        name
        for path in [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/*.py")]
        for name in imported(path)
    }
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_every_part_is_a_layer():
    parts = {path.relative_to(ROOT).parts[1] for path in (ROOT / "jax_spec").rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {"__init__", *LAYERS}


def public_names(module):
    own = [
        name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
    ]
    for name in getattr(module, "__all__", own):
        value = getattr(module, name)
        if name[0] != "_" and (inspect.isclass(value) or inspect.isfunction(value)):
            yield name, value
        if name[0] != "_" and inspect.isclass(value) and value.__module__.startswith("jax_spec"):
            for member, x in vars(value).items():
                if member[0] != "_" and (inspect.isroutine(x) or isinstance(x, property)):
                    yield f"{name}.{member}", getattr(value, member)


@pytest.mark.parametrize("layer", [*LAYERS[:-2], "decode.beams"])
def test_every_public_name_has_a_docstring(layer):
    docs = {
        name: inspect.getdoc(x)
        for name, x in public_names(importlib.import_module(f"jax_spec.{layer}"))
    }
    # A dataclass without one is given its signature.
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []


def test_only_the_binding_knows_xla():
    sources = [
        path
        for path in (ROOT / "ffi").rglob("*.*")
        if re.search(r"#include <(xla|pybind11)/", path.read_text())
    ]
    assert sorted(path.name for path in sources) == ["binding.h", "module.cc"]


def test_help_needs_no_jax_and_importing_changes_no_setting():
    script = """
import sys, jax_spec.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from jax_spec import Engine
assert jax.config.values == before and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
