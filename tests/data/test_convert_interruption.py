"""Tests of `convert` after a killed conversion, and while another conversion locks the output directory."""

import subprocess
import sys

import pytest
from support.files import get_labeled_boxes, write_coco_dataset, write_file

import tercel
from tercel import TercelError
from tercel.data.writers.staging import stage_output

KILLED_CONVERSION = """
import os, pathlib, sys, tercel
from tercel.data.writers.base import DatasetWriter
owner, name = {"writing": (DatasetWriter, "write_file"), "moving": (pathlib.Path, "rename")}[sys.argv[3]]
original = getattr(owner, name)
setattr(owner, name, lambda *arguments: (original(*arguments), os._exit(9)))
tercel.convert(sys.argv[1], sys.argv[2], to="voc")
"""


@pytest.fixture
def dataset_root(tmp_path):
    return write_coco_dataset(tmp_path / "data", [{"bbox": [10, 10, 20, 20]}])


@pytest.mark.parametrize("phase", ["writing", "moving"])
def test_a_retry_after_a_kill_writes_the_same_files_as_a_first_attempt(dataset_root, tmp_path, phase):
    output = tmp_path / "output"
    assert subprocess.run([sys.executable, "-c", KILLED_CONVERSION, dataset_root, output, phase]).returncode == 9
    notes_path = write_file(output / "notes.txt", "user content")
    with pytest.raises(TercelError, match=r"contains notes\.txt\."):
        tercel.convert(dataset_root, output, to="yolo")
    notes_path.unlink()
    paths = [tercel.convert(dataset_root, directory, to="yolo").path for directory in (output, tmp_path / "expected")]
    actual, expected = ({path.relative_to(root) for path in root.rglob("*")} for root in paths)
    assert actual == expected and get_labeled_boxes(output) == get_labeled_boxes(dataset_root)


def test_a_running_conversion_locks_its_output_directory(dataset_root, tmp_path):
    with stage_output(tmp_path / "output") as staging_directory:
        write_file(staging_directory / "first.txt", "first")
        with pytest.raises(TercelError, match="Another process"):
            tercel.convert(dataset_root, tmp_path / "output", to="voc")
    assert [path.name for path in (tmp_path / "output").iterdir()] == ["first.txt"]
