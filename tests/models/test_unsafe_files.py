"""Weights files that reference code, or are corrupt."""

import pickle
import random

import numpy as np
import pytest
import torch
from support.third_party import save_checkpoint
from torch.testing import assert_close

import tercel
from tercel.errors import CheckpointError
from tercel.models.importers.reading import read_tensors

SAVERS = {
    "zip": save_checkpoint,
    "legacy torch": lambda content, path: save_checkpoint(content, path, _use_new_zipfile_serialization=False),
    "pickle 2": lambda content, path: path.write_bytes(pickle.dumps(content, 2)),
    "pickle 4": lambda content, path: path.write_bytes(pickle.dumps(content, 4)),
}


class DirectoryCreator:
    """Creates a directory when it is unpickled."""

    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return exec, (f"import os; os.mkdir({str(self.directory)!r})",)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("file_name", ["model.pth", "model.pdparams", "best.safetensors"])
def test_a_file_that_references_code_is_rejected_and_the_code_does_not_run(saver, file_name, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker_path, path = tmp_path / "marker", tmp_path / file_name
    SAVERS[saver]({"weight": np.zeros(2), "extra": np.array([DirectoryCreator(marker_path)])}, path)
    for load_weights in (tercel.load, lambda path: tercel.create_model("ppyoloe-tiny", 1, weights=path)):
        with pytest.raises(CheckpointError, match=rf"{file_name} references code \(.*exec\)"):
            load_weights(path)
    assert not marker_path.exists()
    pickle.loads(pickle.dumps(DirectoryCreator(marker_path)))
    assert marker_path.exists()


def test_a_pickled_module_is_rejected_with_the_remedy(tmp_path):
    with pytest.raises(CheckpointError, match=r"torch\.save\(model\.state_dict\(\)"):
        tercel.load(save_checkpoint(torch.nn.Linear(1, 1), tmp_path / "model.pt"))


def test_a_small_file_cannot_declare_a_huge_tensor(tmp_path):
    with pytest.raises(CheckpointError, match="not a weights file"):
        read_tensors(save_checkpoint({"weight": torch.zeros(1).expand(1 << 40)}, tmp_path / "model.pt"))


@pytest.mark.parametrize("saver", SAVERS)
def test_arrays_of_any_order_load_and_truncated_files_raise_checkpoint_error(saver, tmp_path):
    values, path = np.arange(6.0).reshape(2, 3), tmp_path / "weights"
    arrays = {"rows": values, "columns": np.asfortranarray(values), "big_endian": values.astype(">f4")}
    SAVERS[saver](arrays, path)
    assert_close(read_tensors(path), dict.fromkeys(arrays, torch.from_numpy(values).float()))
    content, rng = path.read_bytes(), random.Random(0)
    for _ in range(30):
        path.write_bytes(content[: rng.randrange(len(content))])
        with pytest.raises(CheckpointError, match="weights"):
            tercel.load(path)
