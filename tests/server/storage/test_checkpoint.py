"""The file that holds a tree of arrays."""

import gc
import weakref

import numpy as np

from fedtide_server.storage.checkpoint import load_tree, save_tree


def test_a_saved_or_loaded_array_is_freed_without_a_garbage_collection(tmp_path):
    gc.disable()
    try:
        tree = {"stage": {"array": np.zeros(3)}}
        save_tree(tmp_path / "file", tree)
        arrays = [weakref.ref(own["stage"].pop("array")) for own in (tree, load_tree(tmp_path / "file"))]
        assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()
