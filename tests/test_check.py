"""`jax-spec check`."""

from dataclasses import replace

import pytest

from jax_spec.commands import check
from jax_spec.kernels import native


def test_it_compares_every_kernel_that_the_cpu_has(capsys):
    check.run()
    report = capsys.readouterr().out
    agreeing = {line.split()[0] for line in report.splitlines() if "native, agrees" in line}
    assert agreeing == set(native.HANDLERS["cpu"]) - {
        "reserve",
        "read_memory",
        "multiply_registers",
    }
    assert native.cpu.instruction_set() in report


def test_it_names_a_kernel_that_differs(monkeypatch):
    """Float kernels round otherwise than their definitions, which no tolerance of 0 allows."""
    case = next(case for case in check.cases() if case.kernel.__name__ == "attend")
    monkeypatch.setattr(check, "cases", lambda: [replace(case, tolerance=0)])
    with pytest.raises(RuntimeError, match="attend"):
        check.run()
