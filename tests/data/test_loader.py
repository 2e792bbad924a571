import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from support.files import make_voc_xml, write_file, write_noise_image
from torch.testing import assert_close

import tercel
from tercel import Augment, Dataset, Loader, Sample, masks
from tercel.config import ResizeConfig
from tercel.data.synthetic import draw_scene
from tercel.data.transforms.augment import SampleRNG
from tercel.data.transforms.functional import get_resized_size
from tercel.errors import DataError

FIT_CONFIG = ResizeConfig(mode="fit", size=96)


def make_indexed_items(item_count):
    """Return `item_count` items. Each image is filled with its index, and is landscape if the index is odd."""
    return [
        (
            np.full((40, 90, 3) if index % 2 else (90, 40, 3), index, np.uint8),
            [[0, 0, 9, 9]] * (index % 3),
            [0] * (index % 3),
        )
        for index in range(item_count)
    ]


def get_image_indices(loader):
    return [batch.images[:, 0, 0, 0].tolist() for batch in loader]


def test_each_epoch_is_a_new_permutation_grouped_by_aspect_ratio():
    loader = Loader(make_indexed_items(41), 4)
    first_epoch_batches, second_epoch_batches = get_image_indices(loader), get_image_indices(loader)
    assert first_epoch_batches != second_epoch_batches and len(first_epoch_batches) == len(loader) == 11
    assert sorted(index for batch in first_epoch_batches for index in batch) == list(range(41))
    assert sum(len({index % 2 for index in batch}) > 1 for batch in first_epoch_batches) <= 1
    assert get_image_indices(Loader(make_indexed_items(3), 2, shuffle=False)) == [[0, 1], [2]]


def test_batches_are_sharded_with_equal_step_counts_on_all_ranks(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    shards = []
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        shards.append(get_image_indices(Loader(make_indexed_items(9), 4)))
    assert [list(map(len, shard)) for shard in shards] == [[2, 2, 1]] * 2
    assert {index for shard in shards for batch in shard for index in batch} == set(range(9))


def test_batches_depend_on_the_seed_and_not_on_the_workers(scenes):
    def load_batches(**options):
        return [
            batch.get_tensors()
            for batch in Loader(Dataset.open(scenes)["train"], 4, transform=Augment(FIT_CONFIG, "strong"), **options)
        ]

    assert_close(load_batches(workers=1), load_batches(workers=4))
    assert not load_batches(seed=1)[0]["images"].equal(load_batches()[0]["images"])


def test_loader_uses_no_shared_memory_and_no_process():
    initial_children = psutil.Process().children()
    for batch in Loader(make_indexed_items(9), 2, workers=4):
        assert not any(tensor.is_shared() for tensor in batch.get_tensors().values())
        assert psutil.Process().children() == initial_children


def test_batch_is_padded_to_bucket_sizes_without_truncation():
    items = [(np.ones((70, 33, 3), np.uint8), [[0, 0, 5, 5]] * 9, [2] * 9), (np.ones((1, 130)), [], [])]
    (batch,) = Loader(items, 2, shuffle=False)
    assert batch.images.shape == (2, 3, 96, 160) and batch.images.is_contiguous(memory_format=torch.channels_last)
    assert batch.sizes.tolist() == [[70, 33], [1, 130]]
    assert batch.valid.sum(1).tolist() == [9, 0] and batch.boxes.shape[1] == 16


def test_worker_error_propagates_with_the_file_name_and_threads_exit(tmp_path):
    for stem in "abcd":
        write_noise_image(tmp_path / f"{stem}.jpg"), write_file(tmp_path / f"{stem}.xml", make_voc_xml([]))
    split = Dataset.open(tmp_path)["train"]
    with pytest.raises(ZeroDivisionError, match=r"While loading a\.jpg"):
        list(Loader(split, 1, shuffle=False, transform=lambda sample, rng: 1 / 0))
    write_file(tmp_path / "c.jpg", b"corrupt")
    with pytest.raises(DataError, match=r"decode .*c\.jpg"):
        list(Loader(split, 1))
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("tercel")]
    for thread in workers:
        thread.join(10)
    assert not any(thread.is_alive() for thread in workers)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (([1, 2, 3, 4], [0]), r"Item 0: `boxes` must have shape \(N, 4\).*\(4,\)"),
        (([[1, 2, 3, 4]], [0, 0]), r"`labels` must have shape \(1,\)"),
        (([[1, 2, 3, 4]], [2]), "out of range for 2 classes"),
        (([[1, 2, 3, 4]], ["emu"]), "not among the classes"),
        (([[1, 2, 3, 4]], [0], np.zeros((9, 9))), r"`masks` must have shape \(1, 9, 9\)"),
    ],
)
def test_invalid_arrays_raise_with_the_expected_shape(item, message):
    with pytest.raises(DataError, match=message):
        Dataset.open([(np.zeros((9, 9, 3), np.uint8), *item)], classes=["cat", "dog"])


def make_binary_sample(seed):
    """Return a sample with white instances on black, whose label map is the union of their masks."""
    _, instances = draw_scene(np.random.default_rng(seed))
    bitmaps = np.array([masks.decode_rle(rle) for _, rle in instances])
    boxes = [masks.measure_rle(rle)[0] for _, rle in instances]
    sample = Dataset.open([(bitmaps.any(0).astype(np.uint8) * 255, boxes, [0] * len(boxes), bitmaps)])["train"][0]
    return replace(sample, label_map=bitmaps.any(0).astype(np.int16))


@pytest.mark.parametrize("strength", ["none", "light", "strong"])
@pytest.mark.parametrize("mode", ["fit", "stretch", "crop"])
def test_targets_stay_aligned_with_the_image(mode, strength):
    samples = [make_binary_sample(seed) for seed in range(6)]
    augment = Augment(ResizeConfig(mode=mode, size=128, scales=(0.6, 1.5)), strength)
    intersection = union = 0
    for seed in range(24):
        sample = augment(samples[seed % 6], SampleRNG([seed], seed / 24, samples))
        assert (sample.boxes[:, 2:] > sample.boxes[:, :2]).all() and (sample.boxes >= 0).all()
        assert (sample.boxes[:, 2:] <= np.add(sample.size[::-1], 1e-3)).all()
        prediction = tercel.Prediction(
            size=sample.size, classes=[], boxes=sample.boxes, mask_crops=sample.masks.astype(np.float32)
        )
        in_image, in_masks, in_label_map = sample.image[..., 1] > 160, prediction.masks.any(0), sample.label_map == 1
        intersection += (in_image & in_masks & in_label_map).sum()
        union += (in_image | in_masks | in_label_map).sum()
        assert all(
            crop[:6].any() and crop[-6:].any() and crop[:, :6].any() and crop[:, -6:].any()
            for crop in sample.masks[~sample.crowd]
        )
    assert intersection / union > 0.92


@pytest.mark.parametrize(
    ("mode", "target_size", "image_size", "expected"),
    [
        ("fit", 800, (480, 640), (800, 1067)),
        ("fit", 800, (150, 7350), (27, 1333)),
        ("fit", 800, (1, 1), (800, 800)),
        ("stretch", 640, (10, 99), (640, 640)),
        ("crop", 480, (360, 480), (360, 480)),
        ("crop", 480, (3000, 4000), (1536, 2048)),
    ],
)
def test_resized_size_matches_the_resize_mode(mode, target_size, image_size, expected):
    assert get_resized_size(ResizeConfig(mode=mode, size=target_size), image_size) == expected


def test_large_images_are_decoded_once_and_cached_batches_are_identical(tmp_path):
    write_noise_image(tmp_path / "a.jpg", (1200, 1000), 6)
    write_file(tmp_path / "a.xml", make_voc_xml([("cat", [600, 100, 900, 500])], (1000, 1200)))
    cached_loader, uncached_loader = (
        Loader(Dataset.open(tmp_path)["train"], 1, transform=Augment(FIT_CONFIG, "none"), cache_gb=cache_gb)
        for cache_gb in (1, 0)
    )
    (expected,), _ = uncached_loader, list(cached_loader)
    (tmp_path / "a.jpg").unlink()
    assert_close(next(iter(cached_loader)).get_tensors(), expected.get_tensors())
    assert expected.boxes[0, 0].tolist() == pytest.approx([57.6, 9.6, 86.4, 48], abs=0.2)


def test_transform_that_returns_a_float_image_raises():
    with pytest.raises(DataError, match="must be uint8"):
        list(Loader(make_indexed_items(1), 1, transform=lambda sample, rng: Sample(image=sample.image / 255)))
