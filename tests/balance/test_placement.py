import json
import os

import jax
import numpy as np
import pytest

from jax_spec.balance import Meta, Placement, load, save

LAYERS = Placement.of([[[0, 1], [2, 0]], [[2, 2], [1, 0]]], 3)


def test_the_tables_list_each_experts_slots():
    placement = Placement.of([[2, 0, 2], [1, 2, 0]], 3)
    assert placement.replica_count.tolist() == [2, 1, 3]
    assert placement.replica_start.tolist() == [0, 2, 3]
    assert placement.slot_ids.tolist() == [1, 5, 3, 0, 2, 4]


def test_the_initial_layout_is_in_order():
    assert Placement.initial(Meta(6, 2, 3, 2)).slot_expert.ravel().tolist() == list(range(6))
    assert Placement.initial(Meta(5, 2, 2, 3)).slot_expert.tolist() == [[0, 1, 2], [2, 3, 4]]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Placement.of([[0, 0, 2]], 3), "expert 1 has no slot"),
        (lambda: Placement.of([[0, 1, -1]], 2), "holds expert -1"),
        (lambda: Placement.of([[0.0, 1.0]], 2), "integers"),
        (lambda: Meta(4, 5, 2, 2), "top_k"),
    ],
)
def test_an_impossible_layout_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()


def test_a_saved_placement_comes_back(tmp_path):
    save(tmp_path / "p.json", [LAYERS[1]])
    save(tmp_path / "p.json", LAYERS)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path / "p.json"), LAYERS)


def test_a_save_that_fails_changes_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError("disk full")

    (tmp_path / "config.json").write_text('{"format": "pt"}')
    save(tmp_path / "p.json", LAYERS)
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="not a placement"):
        save(tmp_path / "config.json", LAYERS)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        save(tmp_path / "p.json", [LAYERS[0]])
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": "other"}, "not a placement"),
        ({"version": 2}, "version 2"),
        ({"experts": 4}, "expert 3 has no slot"),
        ({"experts": 10**12}, "cannot hold"),
        ({"slot_expert": [0, 1, 2]}, "it needs"),
        ({"slot_expert": [[[0, 1], [2]]]}, "cannot load"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, change, reason):
    save(path := tmp_path / "p.json", LAYERS)
    path.write_text(json.dumps(json.loads(path.read_text()) | change, indent=2))
    with pytest.raises(ValueError, match=reason):
        load(path)
