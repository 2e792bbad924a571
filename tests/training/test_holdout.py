"""The automatic validation split, the image provenance in weights files, and data verification on resume."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.runs import TINY_SETTINGS, StepCallback, read_records

import tercel
from tercel.api.evaluation import predict_split
from tercel.data.deduplication.provenance import Provenance
from tercel.data.synthetic import draw_scene
from tercel.errors import TercelError
from tercel.inference.config import InferenceConfig
from tercel.models.checkpoint import load_weights, save_weights
from tercel.training.holdout import HeldOut, select_val_images


def make_image(seed, brightness=0):
    return draw_scene(np.random.default_rng(seed), (64, 80))[0] // 2 + np.uint8(brightness)


def make_split(images):
    return tercel.Dataset.open([(image, [], []) for image in images])["train"]


def write_images(root, seeds, split=""):
    for directory_name in ("images", "labels"):
        (root / directory_name / split).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        Image.fromarray(make_image(seed)).save(root / "images" / split / f"{seed}.png")
        (root / "labels" / split / f"{seed}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    return root


def parse_seeds(image_names):
    return {int(name.rpartition("/")[2].partition(".")[0]) for name in image_names}


def get_scored_seeds(model, data, split=None):
    evaluator = predict_split(tercel.load(model), tercel.Dataset.open(data), split, InferenceConfig())[1]
    return parse_seeds(record.name for record in evaluator.ground_truth.records)


@pytest.fixture(scope="module")
def parent_run(tmp_path_factory):
    """The path of a run trained on the images with seeds 0 to 13, and the seeds of its two held-out images."""
    root = tmp_path_factory.mktemp("parent")
    run = tercel.train(write_images(root / "data", range(14)), epochs=1, out=root / "run", **TINY_SETTINGS)
    return run.path, parse_seeds(HeldOut.from_run(run.path).names)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("group_sizes", [[3] * 12, [20, 20], [30, 6, 1, 1], [1] * 20])
def test_each_group_is_assigned_to_one_split(group_sizes, seed):
    group_ids = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(group_sizes)), group_sizes))
    val_mask = select_val_images(make_split([make_image(scene, index) for index, scene in enumerate(group_ids)]), seed)
    assert 0.05 <= val_mask.mean() <= 0.5
    assert not set(group_ids[val_mask]) & set(group_ids[~val_mask])


def test_single_video_holds_out_its_last_frames_with_a_warning(caplog):
    val_mask = select_val_images(make_split([make_image(0, index) for index in range(40)]), 0)
    assert np.flatnonzero(val_mask).tolist() == [*range(34, 40)]
    assert "contiguous block" in caplog.text


def test_held_out_images_are_stable_as_the_dataset_grows():
    split = make_split([np.full((4, 4, 3), value, np.uint8) for value in range(240)])
    initial_val_mask, extended_val_mask = select_val_images(split[:200], 0), select_val_images(split, 0)
    assert (initial_val_mask.sum(), extended_val_mask.sum()) == (30, 36)
    assert (extended_val_mask[:200] & ~initial_val_mask).sum() <= 4


def test_provenance_has_36_bytes_per_distinct_image_in_any_order():
    image_records = make_split([make_image(seed) for seed in (0, 1, 2, 0)]).records
    provenance = Provenance().extend(image_records, [])
    assert len(provenance.train) == 3 * 36
    assert provenance == Provenance().extend(image_records[2:], []).extend(image_records[:2], [])


def test_copied_weights_score_only_unseen_images_after_re_encoding(parent_run, tmp_path):
    run_path, held_out_seeds = parent_run
    weights_path, data = shutil.copy(run_path / "best.safetensors", tmp_path), write_images(tmp_path / "a", range(14))
    for path in list(data.glob("images/*.png")):
        Image.open(path).resize((120, 96)).save(path.with_suffix(".jpg"), quality=85)
        path.unlink()
    assert get_scored_seeds(weights_path, data) == held_out_seeds
    training_seeds = set(range(14)) - held_out_seeds
    assert get_scored_seeds(weights_path, write_images(tmp_path / "b", [*training_seeds, 50, 51])) == {50, 51}
    with pytest.raises(TercelError, match="--split train"):
        get_scored_seeds(weights_path, write_images(tmp_path / "c", training_seeds))
    assert get_scored_seeds(weights_path, tmp_path / "c", "train") == training_seeds


def test_fine_tuning_never_validates_on_inherited_training_images(parent_run, tmp_path):
    run_path, held_out_seeds = parent_run
    settings = {"epochs": 1, "seed": 5} | TINY_SETTINGS
    child = tercel.train(write_images(tmp_path / "a", range(14, 18)), weights=run_path, out=tmp_path / "1", **settings)
    data = write_images(tmp_path / "b", range(14))
    grandchild_run = tercel.train(data, weights=child.path, out=tmp_path / "2", **settings)
    assert parse_seeds(HeldOut.from_run(grandchild_run.path).names) == held_out_seeds
    data = write_images(write_images(tmp_path / "c", range(20, 24), "train"), [*range(14), 30], "val")
    run = tercel.train(data, weights=run_path, out=tmp_path / "3", **settings)
    assert get_scored_seeds(run, data) == held_out_seeds | {30}
    assert tercel.evaluate(run, data, precision="fp32") == run.scores and "without_leaks" not in run.scores


def test_leaking_splits_are_also_scored_without_the_leaks(trained_run, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    Image.open(data / "train/0003.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(data / "val/0001.png")
    expected = tercel.evaluate(trained_run, tercel.Dataset.open(scenes)["val"][1:])
    assert tercel.evaluate(trained_run, data)["without_leaks"] == {"images": 5, "leaked_images": 1} | expected
    run = tercel.train(data, epochs=1, out=tmp_path / "run", **TINY_SETTINGS)
    assert run.scores["without_leaks"]["leaked_images"] == 1
    assert tercel.report(run).scores == run.scores


def test_resume_rejects_changed_data_and_accepts_recompressed_files(tmp_path):
    data, run_path = write_images(tmp_path / "data", range(8)), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        tercel.train(data, epochs=2, out=run_path, callbacks=[StepCallback(1)], **TINY_SETTINGS)
    seed = min(set(range(8)) - parse_seeds(HeldOut.from_run(run_path).names))
    Image.fromarray(make_image(99)).save(data / f"images/{seed}.png")
    with pytest.raises(TercelError, match="train images"):
        tercel.train(resume=run_path)
    write_images(data, [seed])
    (data / f"labels/{seed}.txt").write_text("0 0.4 0.4 0.5 0.5\n")
    with pytest.raises(TercelError, match="train labels"):
        tercel.train(resume=run_path)
    write_images(data, [seed])
    for path in data.glob("images/*.png"):
        Image.open(path).copy().save(path, compress_level=0)
    assert "box" in tercel.train(resume=run_path).scores


def test_corrupt_and_non_finite_weights_are_rejected(parent_run, tmp_path):
    source_path, path = parent_run[0] / "best.safetensors", tmp_path / "weights.safetensors"
    content = bytearray(source_path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(TercelError, match="CRC-32"):
        tercel.load(path)
    spec, state = load_weights(source_path)
    save_weights(path, spec, state | {"pixel_std": state["pixel_std"] * torch.inf})
    with pytest.raises(TercelError, match="infinite values in pixel_std"):
        tercel.load(path)


def test_resume_accepts_a_sequence_with_random_transforms_and_rejects_a_changed_sequence(tmp_path):
    class RandomSequence(list):
        def __getitem__(self, index):
            return make_image(None), [[0, 0, 30, 30]], [0]

    with pytest.raises(KeyboardInterrupt):
        tercel.train(
            RandomSequence(range(2)), epochs=2, val=False, out=tmp_path, callbacks=[StepCallback(1)], **TINY_SETTINGS
        )
    with pytest.raises(TercelError, match="train images"):
        tercel.train([(make_image(seed), [[0, 0, 30, 30]], [0]) for seed in range(2)], resume=tmp_path)
    tercel.train(RandomSequence(range(2)), resume=tmp_path)
    assert read_records(tmp_path)[-1]["step"] == 2
