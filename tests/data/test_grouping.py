"""Near-duplicates are grouped, and distinct images are not."""

import cv2
import numpy as np
import pytest

import tercel
from tercel.data.annotations import ImageRecord
from tercel.data.deduplication.fingerprint import (
    compute_fingerprint,
    find_nearest_distances,
    orient_hashes,
    stack_hashes,
)
from tercel.data.deduplication.grouping import group_images
from tercel.data.synthetic import draw_scene


def make_texture(seed, size=128):
    coefficients = np.random.default_rng(seed).normal(size=(size, size)) / np.hypot(*np.indices((size, size)) + 1)
    return cv2.normalize(cv2.idct(coefficients), None, 20, 200, cv2.NORM_MINMAX).astype(np.uint8)


def compute_groups(images, names=None):
    names = names or [f"{index}.png" for index in range(len(images))]
    pairs = zip(names, images, strict=True)
    return group_images(
        [ImageRecord(name, "", fingerprint=compute_fingerprint(image)) for name, image in pairs]
    ).tolist()


AUGMENTATIONS = {
    "jpeg": lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], 0),
    "resize": lambda image: cv2.resize(image, (640, 300)),
    "flip": np.fliplr,
    "rotation_90": np.rot90,
    "brightness": lambda image: image * 1.25,
    "blur": lambda image: cv2.GaussianBlur(image, (0, 0), 1.5),
    "noise": lambda image: image + np.random.default_rng(0).normal(0, 6, image.shape),
    "crop": lambda image: image[4:-6, 8:-2],
    "rotation": lambda image: cv2.warpAffine(image, cv2.getRotationMatrix2D((64, 64), 10, 1), (128, 128)),
}


@pytest.mark.parametrize("augment", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_augmented_copies_are_grouped_with_their_originals(augment):
    originals = [make_texture(seed) for seed in range(20)]
    assert compute_groups([*originals, *map(augment, originals)]) == [*range(20)] * 2


def test_derived_orientations_equal_the_hashes_of_oriented_images():
    image = make_texture(0, 64)
    oriented_images = [
        source[::y_step, ::x_step] for source in (image, image.T) for y_step in (1, -1) for x_step in (1, -1)
    ]
    expected = stack_hashes(map(compute_fingerprint, oriented_images))
    assert np.array_equal(orient_hashes(expected[:1])[:, 0], expected)


def test_nearest_neighbor_search_finds_duplicates_among_1000_references():
    images = [make_texture(seed, 64) for seed in range(1100)]
    queries = [compute_fingerprint(np.rot90(image) + 1) for image in images[900:]]
    distances = find_nearest_distances(queries, [compute_fingerprint(image) for image in images[:1000]])
    assert (distances <= 8).tolist() == [True] * 100 + [False] * 100


def test_constant_and_similar_images_are_not_grouped():
    rng = np.random.default_rng(0)
    images = [np.full((40, 40, 3), value, np.uint8) for value in range(30)]
    images += [rng.integers(0, 3, (40, 40, 3), np.uint8) for _ in range(30)]
    images += [draw_scene(rng)[0] for _ in range(100)]
    assert compute_groups(images) == [*range(160)]


def test_panning_clips_are_split_at_scene_changes():
    scenes = [make_texture(seed, 192) for seed in range(4)]
    frames = [scene[:128, 3 * offset :][:, :128] for scene in scenes for offset in range(12)]
    assert compute_groups(frames) == np.repeat([0, 12, 24, 36], 12).tolist()


def test_file_names_link_roboflow_copies_and_frames_of_one_video():
    names = [f"a_jpg.rf.{0:032x}.jpg", f"b_jpg.rf.{1:032x}.jpg", f"a_jpg.rf.{2:032x}.jpg", "c.mp4/1.png", "c.mp4/9.png"]
    assert compute_groups([make_texture(seed) for seed in range(5)], names) == [0, 1, 0, 3, 3]


def test_real_videos_form_one_group_each(shared_data):
    paths = sorted(shared_data.glob("mot15/*/img1/*.jpg"))[::5]
    groups = compute_groups([cv2.imread(str(path)) for path in paths])
    assert len(set(groups)) == len({(group, path.parent) for group, path in zip(groups, paths, strict=True)}) == 2


def test_re_encoded_copy_of_train_is_not_used_for_validation(tmp_path):
    for split, suffix in (("train", "png"), ("val", "jpg")):
        for directory_name in ("images", "labels"):
            (tmp_path / directory_name / split).mkdir(parents=True)
        for index in range(3):
            cv2.imwrite(str(tmp_path / f"images/{split}/{index}.{suffix}"), make_texture(index))
            (tmp_path / f"labels/{split}/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    assert not tercel.Dataset.open(tmp_path).has_own_val
    cv2.imwrite(str(tmp_path / "images/val/0.jpg"), make_texture(9))
    assert tercel.Dataset.open(tmp_path).has_own_val
