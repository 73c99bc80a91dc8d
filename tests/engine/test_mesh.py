import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def start(*arguments):
    command = [sys.executable, HERE / "mesh_scenarios.py", *map(str, arguments)]
    environment = os.environ | {
        "PYTHONPATH": str(HERE.parent),
        "JAX_PLATFORMS": "cpu",
        "JAX_SPEC_THREADS": "1",
    }
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("scenario", ["dense", "experts"])
def test_eight_devices_agree_with_one(scenario, tmp_path):
    process = start(scenario, tmp_path)
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def test_two_processes_agree_and_a_killed_one_ends_the_other(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    survivor, victim = (start("processes", tmp_path, port, rank) for rank in range(2))
    try:
        _, errors = victim.communicate(timeout=600)
        assert victim.returncode == -signal.SIGKILL, errors
        _, errors = survivor.communicate(timeout=120)  # raises if it hangs
    finally:
        survivor.kill(), victim.kill()
    assert survivor.returncode != 0
    assert "JaxRuntimeError" in errors
    assert (tmp_path / "0.txt").read_text() == (tmp_path / "1.txt").read_text()
