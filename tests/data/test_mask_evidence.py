"""Mask readers infer layouts from file content, and the output of the masks writer round-trips."""

import numpy as np
import pytest
from PIL import Image
from support.files import IMAGE_SIZE, get_labeled_boxes, write_file, write_image, write_noise_image

import tercel
from tercel import Dataset, TercelError

FIRST_BOX, SECOND_BOX, FIELD_BOX = (10, 5, 30, 15), (50, 20, 80, 40), (5, 3, 95, 47)


def make_mask(*regions, dtype=np.uint8):
    """Return a mask with each (xyxy box, value) of `regions` filled."""
    pixels = np.zeros(IMAGE_SIZE, dtype)
    for (left, top, right, bottom), value in regions:
        pixels[top:bottom, left:right] = value
    return pixels


def write_pages(path, *pages):
    write_image(path, pages[0], save_all=True, append_images=[*map(Image.fromarray, pages[1:])])


def count_pixels(dataset, index=0, split="train"):
    labels, counts = np.unique(dataset[split].records[index].read_label_map(), return_counts=True)
    return {
        dataset.classes[label] if label >= 0 else "void": count for label, count in zip(labels, counts, strict=True)
    }


def write_fundus_dataset(root, label_pattern):
    for index in range(21, 25):
        write_noise_image(root / f"training/images/{index}_training.tif")
        write_image(root / f"training/mask/{index}_training_mask.gif", make_mask((FIELD_BOX, 255)))
        write_image(root / "training" / label_pattern.format(index), make_mask((FIRST_BOX, 255)))


@pytest.mark.parametrize("pattern", ["1st_manual/{}_manual1.gif", "manual/{}_training.png", "v/{}_training_1stHO.png"])
def test_labels_replace_field_of_view_masks(tmp_path, pattern):
    write_fundus_dataset(tmp_path, pattern)
    assert count_pixels(Dataset.open(tmp_path))["1"] == 200
    assert count_pixels(Dataset.open(tmp_path, labels="mask"))["1"] == 90 * 44


def test_masks_of_two_annotators_require_the_labels_flag(tmp_path):
    write_fundus_dataset(tmp_path, "1st_manual/{}_manual1.gif")
    for index in range(21, 25):
        write_image(tmp_path / f"training/2nd_manual/{index}_manual2.gif", make_mask((SECOND_BOX, 255)))
    with pytest.raises(TercelError, match=r"1st_manual.*2nd_manual.*--labels"):
        Dataset.open(tmp_path)
    assert count_pixels(Dataset.open(tmp_path, labels="2nd_manual"))["1"] == 600


def test_field_of_view_masks_with_unpaired_masks_are_rejected(tmp_path):
    write_fundus_dataset(tmp_path, "vessels/v{}.png")
    with pytest.raises(TercelError, match=r"vessels.*--labels"):
        Dataset.open(tmp_path)


@pytest.mark.parametrize("second_name", ["a_mask_1.png", "a_mask2.png", "a_mask (2).png"])
def test_numbered_masks_are_merged(tmp_path, second_name):
    for stem in "ab":
        write_noise_image(tmp_path / f"images/{stem}.png")
        write_image(tmp_path / f"masks/{stem}_mask.png", make_mask((FIRST_BOX, 255)))
    write_image(tmp_path / "masks" / second_name, make_mask((SECOND_BOX, 255)))
    dataset = Dataset.open(tmp_path)
    assert [count_pixels(dataset, index)["1"] for index in range(2)] == [800, 200] and not list(dataset.diagnostics)
    boxes = [box for _, box in get_labeled_boxes(tmp_path, task="instance")]
    assert boxes == [[*FIRST_BOX], [*SECOND_BOX], [*FIRST_BOX]]
    write_image(tmp_path / "masks" / second_name, make_mask(((11, 5, 31, 15), 255)))
    with pytest.raises(TercelError, match="label the same pixels"):
        Dataset.open(tmp_path)


@pytest.mark.parametrize("class_list", ["cat\ndog\n", "background\ncat\ndog\n"])
def test_mask_pages_map_to_classes(tmp_path, class_list):
    write_file(tmp_path / "classes.txt", class_list)
    for stem, value in (("a", 255), ("b", 0)):
        write_noise_image(tmp_path / f"images/{stem}.png")
        write_pages(tmp_path / f"masks/{stem}.tif", make_mask((FIRST_BOX, value)), make_mask((SECOND_BOX, 255)))
    dataset = Dataset.open(tmp_path)
    assert count_pixels(dataset) == {"background": 4200, "cat": 200, "dog": 600}
    assert count_pixels(dataset, 1) == {"background": 4400, "dog": 600}


def test_overlapping_pages_are_rejected_and_thumbnails_skipped(tmp_path):
    write_noise_image(tmp_path / "images/a.png")
    mask = make_mask((FIRST_BOX, 255))
    write_pages(tmp_path / "masks/a.tif", mask, mask[::2, ::2].copy())
    assert count_pixels(Dataset.open(tmp_path))["1"] == 200
    write_pages(tmp_path / "masks/a.tif", mask, make_mask((FIELD_BOX, 255)))
    with pytest.raises(TercelError, match="2 pages that overlap"):
        Dataset.open(tmp_path)


def test_trimaps_are_read_as_class_masks(tmp_path):
    for index in range(6):
        write_noise_image(tmp_path / f"images/{index}.jpg")
        regions = [((0, 0, 100, 50), 2), ((45, 15, 85, 45), 3), (SECOND_BOX, 1)]
        write_image(tmp_path / f"masks/{index}.png", make_mask(*regions[: 1 if index == 5 else 3]))
    assert count_pixels(Dataset.open(tmp_path)) == {"1": 600, "2": 3800, "3": 600}


@pytest.mark.parametrize("segment_ids", [(1_000_003, 7, 70_000), (0x010101, 0x020202, 0x030303)])
def test_panoptic_ids_map_to_categories(tmp_path, segment_ids):
    write_noise_image(tmp_path / "train/1.jpg")
    id_map = make_mask(*zip((FIELD_BOX, FIRST_BOX, SECOND_BOX), segment_ids, strict=True), dtype=np.uint32)
    pixels = np.dstack([id_map % 256, id_map // 256 % 256, id_map // 65536]).astype(np.uint8)
    write_image(tmp_path / "annotations/panoptic_train/1.png", pixels)
    segments = [{"id": key, "category_id": value} for key, value in zip(segment_ids, (9, 1, 1), strict=True)]
    document = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "annotations": [{"image_id": 1, "file_name": "1.png", "segments_info": segments}],
        "categories": [{"id": 1, "name": "person", "isthing": 1}, {"id": 9, "name": "grass", "isthing": 0}],
    }
    write_file(tmp_path / "annotations/panoptic_train.json", document)
    assert count_pixels(Dataset.open(tmp_path, task="semantic")) == {"void": 1040, "person": 800, "grass": 3160}
    assert get_labeled_boxes(tmp_path, task="instance") == [("person", [*FIRST_BOX]), ("person", [*SECOND_BOX])]
    segments.pop()
    write_file(tmp_path / "annotations/panoptic_train.json", document)
    with pytest.raises(TercelError, match="does not list"):
        Dataset.open(tmp_path, task="semantic")


def test_cvat_cityscapes_export_uses_its_class_list(tmp_path):
    write_file(tmp_path / "label_colors.txt", "0 0 0 background\n9 9 1 apple\n1 9 9 star fruit\n")
    write_noise_image(tmp_path / "imgsFine/leftImg8bit/default/a_leftImg8bit.jpg")
    write_image(tmp_path / "gtFine/default/a_gtFine_labelIds.png", make_mask((FIRST_BOX, 1), (SECOND_BOX, 2)))
    instance_ids = make_mask((FIRST_BOX, 1001), (SECOND_BOX, 2002), dtype=np.uint16)
    write_image(tmp_path / "gtFine/default/a_gtFine_instanceIds.png", instance_ids)
    dataset = Dataset.open(tmp_path, task="semantic")
    assert count_pixels(dataset) == {"background": 4200, "apple": 200, "star fruit": 600} and not list(
        dataset.diagnostics
    )
    assert get_labeled_boxes(tmp_path, task="instance") == [("apple", [*FIRST_BOX]), ("star fruit", [*SECOND_BOX])]


@pytest.mark.parametrize(
    ("last_row", "colors", "expected"),
    [
        ("Total,128,64,0", [(128, 0, 0), (0, 64, 0)], ["item", "price"]),
        ("Total,,,", [(128, 0, 0), (0, 64, 0)], ["item", "price"]),
        ("total,128,64,0", [(128, 0, 0), (128, 64, 0)], ["item", "price", "total"]),
    ],
)
def test_total_row_is_a_class_only_if_masks_use_it(tmp_path, last_row, colors, expected):
    write_file(tmp_path / "class_dict.csv", f"name,r,g,b\nitem,128,0,0\nprice,0,64,0\n{last_row}\n")
    write_noise_image(tmp_path / "images/a.jpg")
    write_image(tmp_path / "masks/a.png", np.array(colors, np.uint8)[make_mask((FIRST_BOX, 1))])
    assert Dataset.open(tmp_path).classes == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_written_masks_round_trip_with_any_file_names(tmp_path, seed, task):
    rng = np.random.default_rng(seed)
    stem_tokens = ["a", "mask", "label", "gt", "inst", "class", "image", "L", "1", "val", "png"]
    stems = {"a", "a_mask", "a_mask_1", *(rng.choice([*"_-. "]).join(rng.choice(stem_tokens, 2)) for _ in range(8))}
    expected = {}
    for index, stem in enumerate(sorted(stems)):
        write_image(tmp_path / f"source/{stem}.png", make_mask((FIELD_BOX, index + 1)))  # a mask-like image
        expected[index + 1] = 10 * (index + 1)
        cat_shape = {"label": "cat", "shape_type": "rectangle", "points": [[0, 0], [index + 1, 10]]}
        dog_shape = {"label": "dog", "shape_type": "rectangle", "points": [[50, 20], [80, 40]]}
        write_file(tmp_path / f"source/{stem}.json", {"imagePath": f"{stem}.png", "shapes": [cat_shape, dog_shape]})
    tercel.convert(tmp_path / "source", tmp_path / "masks", to="masks", format="labelme")
    dataset = Dataset.open(tmp_path / "masks", task=task)
    image_ids = [np.asarray(Image.open(dataset.root / record.name)).max() for record in dataset["train"].records]
    if task == "semantic":
        areas = [count_pixels(dataset, index)["cat"] for index in range(len(image_ids))]
    else:
        areas = [box[2] * box[3] for name, box in get_labeled_boxes(dataset) if name == "cat"]
    assert dict(zip(image_ids, areas, strict=True)) == expected
