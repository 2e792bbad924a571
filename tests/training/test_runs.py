import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.files import hash_directory
from support.runs import TINY_SETTINGS, generate_items, read_records
from torch.testing import assert_close

import tercel
from tercel import TercelError
from tercel.training import holdout


def test_run_directory_contains_config_log_metrics_and_weights(trained_run):
    expected_names = {"config.yaml", "metrics.jsonl", "train.log", "best.safetensors", "last.safetensors", "resume.pt"}
    assert {path.name for path in trained_run.path.iterdir()} >= expected_names | {"environment.json", "validation.npz"}
    assert read_records(trained_run)[0].keys() == {
        *("epoch", "step", "lr", "images_per_second", "seconds", "data_seconds"),
        *("loss", "rpn_class", "rpn_box", "rcnn_class", "rcnn_box", "mask"),
        *("rpn_accuracy", "rpn_l1", "rcnn_accuracy", "rcnn_l1", "mask_accuracy", "mask_foreground_accuracy"),
    }
    losses = [record["loss"] for record in read_records(trained_run) if "loss" in record]
    assert losses[-1] < losses[0]
    assert [record["epoch"] for record in read_records(trained_run) if "box" in record] == [4, 8]
    assert "coco format" in (trained_run.path / "train.log").read_text()
    assert yaml.safe_load((trained_run.path / "config.yaml").read_text())["lr"] > 0


def test_evaluate_reproduces_the_validation_scores(trained_run, scenes):
    assert trained_run.scores["mask"]["AP50"] > 0
    assert tercel.evaluate(trained_run.path, scenes) == trained_run.scores


def test_held_out_images_are_recorded_and_eval_finds_them_after_a_move(scenes, tmp_path):
    run = tercel.train(scenes / "train.json", epochs=1, out=tmp_path / "run", **TINY_SETTINGS)
    assert len(json.loads((run.path / "held_out.json").read_text())["names"]) == 2
    assert read_records(run)[0]["step"] == 4
    moved_directory = shutil.copytree(scenes, tmp_path / "moved")
    assert tercel.evaluate(run, moved_directory / "train.json") == run.scores
    assert tercel.evaluate(run, moved_directory / "train.json", split="train") != run.scores


def test_run_without_validation_has_no_scores_and_best_equals_last(scenes, tmp_path):
    run = tercel.train(scenes, epochs=2, val=False, out=tmp_path, **TINY_SETTINGS)
    assert run.scores == {}
    assert_close(load_file(tmp_path / "best.safetensors"), load_file(tmp_path / "last.safetensors"))
    expected = hash_directory(tmp_path)
    with pytest.raises(TercelError, match="already contains a run"):
        tercel.train(scenes, out=tmp_path, **TINY_SETTINGS)
    assert hash_directory(tmp_path) == expected


def test_callbacks_receive_every_event_and_can_stop_the_run(scenes, tmp_path):
    events = []

    class EventRecorder:
        def __getattr__(self, event):
            return lambda status: (events.append(event), setattr(status, "stop", status.step == 2))

    run = tercel.train(
        scenes, epochs=9, val_interval=5, batch_size=8, callbacks=[EventRecorder()], out=tmp_path, **TINY_SETTINGS
    )
    expected_events = [
        "run_start",
        "epoch_start",
        *["step_start", "step_end"] * 2,
        "validation_start",
        "validation_end",
        "epoch_end",
        "run_end",
    ]
    assert events == [f"on_{event}" for event in expected_events]
    assert "box" in run.scores


def test_keyword_arguments_override_the_config_file(scenes, tmp_path):
    (tmp_path / "settings.yaml").write_text("lr: 1e-4\nepochs: 5\nbatch-size: 16\narchitecture: {fpn_width: 16}\n")
    run = tercel.train(scenes, config=tmp_path / "settings.yaml", epochs=1, out=tmp_path / "run", **TINY_SETTINGS)
    saved_config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (saved_config["lr"], saved_config["epochs"], saved_config["batch_size"]) == (1e-4, 1, 16)
    assert tercel.load(run).spec.architecture.fpn_width == 16


def test_training_preserves_the_rng_state_and_thread_count(tmp_path):
    rng_state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    run = tercel.train(list(generate_items(8)), epochs=1, threads=thread_count + 1, out=tmp_path, **TINY_SETTINGS)
    assert tercel.load(run).classes == ["0", "1"]
    assert torch.get_rng_state().equal(rng_state) and torch.get_num_threads() == thread_count


def test_sequence_with_random_transforms_is_rejected_for_validation(tmp_path):
    class RandomSequence(list):
        def __getitem__(self, index):
            return np.random.default_rng().random((40, 40, 3)), [[0, 0, 9, 9]], [0]

    with pytest.raises(TercelError, match="different pixels each time"):
        tercel.train(RandomSequence(range(8)), out=tmp_path, **TINY_SETTINGS)


def test_training_on_one_split_keeps_the_users_category_ids(tmp_path):
    data = tercel.Dataset.open(list(generate_items()), classes=np.array(["dark", "bright"]))
    spec = tercel.load(tercel.train(data["train"], epochs=1, val=False, out=tmp_path, **TINY_SETTINGS)).spec
    assert (spec.classes, spec.category_ids) == (("dark", "bright"), (0, 1))


def test_objects_that_are_tiny_after_resizing_cause_a_warning(scenes, trained_run, tmp_path):
    run = tercel.train(scenes, model="fasterrcnn-tiny", image_size=32, epochs=1, val=False, out=tmp_path)
    assert ["larger --image-size" in (result.path / "train.log").read_text() for result in (run, trained_run)] == [
        True,
        False,
    ]


def test_val_split_that_duplicates_train_is_replaced_by_held_out_images(scenes, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(scenes / "train", tmp_path / "data" / split)
        shutil.copy(scenes / "train.json", tmp_path / f"data/{split}.json")
    run = tercel.train(tmp_path / "data", epochs=1, out=tmp_path / "run", **TINY_SETTINGS)
    held_out_names = holdout.HeldOut.from_run(run.path).names
    assert len(held_out_names) == round(0.15 * len(list((scenes / "train").iterdir())))
    assert tercel.report(run).scores == run.scores
    assert tercel.evaluate(run, tmp_path / "data", precision="fp32") == run.scores


@pytest.mark.parametrize(
    ("image_side", "box_side", "image_size", "expected_size"),
    [(1024, 128, None, 128), (1024, 84, None, 192), (1024, 8, None, 256), (128, 4, None, 128), (1024, 8, 96, 96)],
)
def test_default_image_size_increases_for_small_objects(tmp_path, image_side, box_side, image_size, expected_size):
    items = [(np.zeros((image_side, image_side, 3), np.uint8), [[0, 0, box_side, box_side]], [0])]
    run = tercel.train(items, model="fasterrcnn-tiny", image_size=image_size, epochs=1, val=False, out=tmp_path)
    assert tercel.load(run).spec.framing.size == expected_size
