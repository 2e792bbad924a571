"""The export of each annotation tool is read in its common directory layouts."""

import base64
import csv
import io

import numpy as np
import pytest
from scipy.io import savemat
from support.files import (
    IMAGE_SIZE,
    decode_instance_mask,
    format_diagnostics,
    get_labeled_boxes,
    make_coco_document,
    make_voc_xml,
    write_coco_dataset,
    write_file,
    write_image,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError

CAT = ("cat", [10, 5, 30, 15])


def get_image_names(dataset):
    return {name: [record.name for record in split.records] for name, split in dataset.items()}


@pytest.mark.parametrize(
    ("directory", "settings", "format_name", "expected_counts"),
    [
        ("bccd", {}, "voc", {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}),
        ("pennfudan", {}, "masks", {"train": (136, 337), "val": (34, 86)}),
        ("coco_tiny", {}, "coco", {"train": (50, 470), "val": (50, 382)}),
        ("camvid", {"ignore": 11}, "masks", {"train": (184, 0), "val": (34, 0)}),
        ("voc_seg", {"task": "semantic"}, "masks", {"train": (9, 0)}),
        ("voc_seg", {"task": "detection"}, "voc", {"train": (6, 13)}),
        ("voc_seg", {"task": "instance"}, "masks", {"train": (1, 2)}),
        ("yolo_sharks", {}, "yolo", {"train": (7, 44), "val": (2, 10), "test": (1, 6)}),
        ("yolo_squirrels", {}, "yolo", {"train": (11, 11), "val": (11, 11)}),
        ("labelme/polygons", {}, "labelme", {"train": (3, 12)}),
        ("labelme/rectangles", {}, "labelme", {"train": (3, 9)}),
        ("labelme/primitives", {}, "labelme", {"train": (1, 5)}),
        ("labelme/embedded", {}, "labelme", {"train": (1, 4)}),
    ],
)
def test_public_datasets_have_their_published_counts(shared_data, directory, settings, format_name, expected_counts):
    result = tercel.check(shared_data / directory, **settings)
    assert result.ok and result.format == format_name and result.sheet.is_file()
    assert {name: (split["images"], split["objects"]) for name, split in result.splits.items()} == expected_counts


@pytest.mark.parametrize(
    ("image_directory", "label_path"),
    [
        ("{}2017", "annotations/instances_{}2017.json"),
        ("{}", "{}/_annotations.coco.json"),
        ("photos/{}", "meta/my-{}-v2.json"),
        ("set/{}/images", "set/{}/result.json"),
        ("images/{}", "annotations/instances_{}.json"),
    ],
)
def test_coco_layouts_are_read(tmp_path, image_directory, label_path):
    for split in ("train", "valid"):
        (
            write_noise_image(tmp_path / image_directory.format(split) / "a.jpg"),
            write_file(tmp_path / label_path.format(split), make_coco_document([{"bbox": [10, 5, 20, 10]}])),
        )
    write_file(tmp_path / "annotations/captions_train2017.json", make_coco_document([{"caption": "a cat"}]))
    write_file(tmp_path / "results.json", [{"image_id": 1, "bbox": [0, 0, 1, 1]}])
    dataset = Dataset.open(tmp_path)
    assert get_image_names(dataset) == {
        "train": [f"{image_directory.format('train')}/a.jpg"],
        "val": [f"{image_directory.format('valid')}/a.jpg"],
    }
    assert dataset["validation"] is dataset["val"]
    single_split = Dataset.open(tmp_path / label_path.format("valid"))
    assert list(single_split) == ["train"] and np.array_equal(single_split["train"][0].image, dataset["val"][0].image)


@pytest.mark.parametrize("counts", [[1, 2, 3], "123"])
def test_rle_is_column_major_and_starts_with_zeros(tmp_path, counts):
    write_noise_image(tmp_path / "a.png", (2, 3))
    write_file(
        tmp_path / "a.json",
        make_coco_document([{"segmentation": {"size": [2, 3], "counts": counts}}], [{"id": 1, "file_name": "a.png"}]),
    )
    assert decode_instance_mask(Dataset.open(tmp_path)).tolist() == [[0, 1, 0], [1, 0, 0]]


def test_voc_devkit_union_and_per_class_lists_are_ignored(tmp_path):
    for directory, stems in (("VOC2007", "abc"), ("VOC2012", "d")):
        for stem in stems:
            (
                write_noise_image(tmp_path / f"{directory}/JPEGImages/{stem}.jpg"),
                write_file(tmp_path / f"{directory}/Annotations/{stem}.xml", make_voc_xml([CAT])),
            )
    for name, text in {"train": "a\r\n\r\n", "val": "b", "trainval": "a\nb", "test": "c", "cat_val": "a -1"}.items():
        write_file(tmp_path / f"VOC2007/ImageSets/Main/{name}.txt", text)
    (
        write_file(tmp_path / "VOC2012/ImageSets/Main/train.txt", "d"),
        write_file(tmp_path / "VOC2012/ImageSets/Segmentation/val.txt", "d"),
    )
    assert {name: [path[-5] for path in paths] for name, paths in get_image_names(Dataset.open(tmp_path)).items()} == {
        "train": ["a", "d"],
        "val": ["b"],
        "test": ["c"],
    }


def test_paddledetection_pair_lists_and_label_list_are_read(tmp_path):
    for split, stem in (("train", "road 1"), ("valid", "road 2")):
        (
            write_noise_image(tmp_path / f"images/{stem}.png"),
            write_file(tmp_path / f"annotations/{stem}.xml", make_voc_xml([CAT])),
        )
        write_file(tmp_path / f"{split}.txt", f"./images/{stem}.png ./annotations/{stem}.xml\n")
    write_file(tmp_path / "label_list.txt", "dog\ncat\n")
    dataset = Dataset.open(tmp_path)
    assert get_image_names(dataset) == {
        "train": ["images/road 1.png"],
        "val": ["images/road 2.png"],
    } and dataset.classes == [
        "dog",
        "cat",
    ]


def test_voc_parts_and_stale_filenames_are_ignored(tmp_path):
    part_xml = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    (
        write_noise_image(tmp_path / "a.jpg"),
        write_noise_image(tmp_path / "b.jpg"),
        write_file(tmp_path / "a.xml", make_voc_xml([(*CAT, part_xml)], head="<filename>b.jpg</filename>")),
    )
    dataset = Dataset.open(tmp_path)
    assert (
        get_labeled_boxes(dataset) == [CAT]
        and get_image_names(dataset) == {"train": ["a.jpg"]}
        and "no XML file were skipped (1): b.jpg" in format_diagnostics(dataset)
    )


@pytest.mark.parametrize(
    ("image_directory", "label_directory", "metadata_files"),
    [
        (
            "images/{}",
            "labels/{}",
            {"data.yaml": "path: ../x\ntrain: images/train\nval: images/val\nnames:\n  0: dog\n  1: cat"},
        ),
        (
            "{}/images",
            "{}/labels",
            {"data.yaml": "train: ../train/images\nval: C:\\me\\val\\images\nnames: [dog, cat]"},
        ),
        (
            "obj_{}_data",
            "obj_{}_data",
            {
                "obj.names": "dog\ncat",
                "train.txt": "data/obj_train_data/a.jpg\ndata/obj_train_data/b.jpg",
                "valid.txt": "data/obj_val_data/a.jpg",
            },
        ),
        ("{}", "{}", {"train/classes.txt": "dog\ncat\n", "val/classes.txt": "dog\ncat\n"}),
    ],
)
def test_yolo_layouts_are_read(tmp_path, image_directory, label_directory, metadata_files):
    for split in ("train", "val"):
        (
            write_noise_image(tmp_path / image_directory.format(split) / "a.jpg"),
            write_file(tmp_path / label_directory.format(split) / "a.txt", "1 0.2 0.2 0.2 0.2\n"),
        )
    write_noise_image(tmp_path / image_directory.format("train") / "b.jpg")
    for name, text in metadata_files.items():
        write_file(tmp_path / name, text)
    dataset = Dataset.open(tmp_path)
    assert get_labeled_boxes(dataset) == get_labeled_boxes(dataset, "val") == [CAT] and dataset.classes == [
        "dog",
        "cat",
    ]
    assert (len(dataset["train"]), len(dataset["val"]), len(dataset["train"][1].boxes)) == (2, 1, 0)


def test_yaml_splits_override_directory_names(tmp_path):
    for directory in ("monday", "tuesday"):
        (
            write_noise_image(tmp_path / f"images/{directory}/a.jpg"),
            write_file(tmp_path / f"labels/{directory}/a.txt", "0 0.2 0.2 0.2 0.2"),
        )
    yaml_path = write_file(tmp_path / "set.yaml", "train: images/tuesday\nval: /home/me/images/monday\nnames: [cat]")
    assert get_image_names(Dataset.open(yaml_path)) == {
        "train": ["images/tuesday/a.jpg"],
        "val": ["images/monday/a.jpg"],
    }


def test_labelme_embedded_image_and_brush_masks_are_read(tmp_path):
    def encode_base64(path):
        return base64.b64encode(path.read_bytes()).decode()

    brush_path = write_image(tmp_path / "brush.png", np.tri(4, dtype=bool))
    shapes = [
        {"label": "cat", "shape_type": "mask", "points": [[10, 5], [13, 8]], "mask": encode_base64(brush_path)},
        {"label": "__ignore__", "points": [[0, 0], [9, 0], [9, 9]]},
    ]
    write_file(
        tmp_path / "set/a.json",
        {
            "shapes": shapes,
            "imagePath": "missing.png",
            "imageData": encode_base64(write_noise_image(tmp_path / "a.png")),
            "imageHeight": 50,
            "imageWidth": 100,
        },
    )
    dataset = Dataset.open(tmp_path / "set")
    assert (
        dataset.classes == ["cat"]
        and dataset["train"][0].size == IMAGE_SIZE
        and dataset["train"][0].crowd.tolist() == [False, True]
    )
    assert np.array_equal(decode_instance_mask(dataset)[5:9, 10:14], np.tri(4))


def test_cvat_for_images_is_read(tmp_path):
    write_noise_image(tmp_path / "images/Train/a.jpg"), write_noise_image(tmp_path / "images/Validation/a.jpg")
    write_file(
        tmp_path / "annotations.xml",
        """<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
        <meta><project><labels><label><name>dog</name></label><label><name>cat</name></label></labels></project></meta>
        <image id="0" name="a.jpg" subset="Train" width="100" height="50">
          <box label="cat" xtl="10.00" ytl="5.00" xbr="30.00" ybr="15.00"/><tag label="dog"/>
          <box label="dog" xtl="40" ytl="20" xbr="60" ybr="30" rotation="90.00"/>
          <mask label="dog" rle="1, 3, 2" left="7" top="8" width="3" height="2"/>
          <ellipse label="cat" cx="50" cy="25" rx="10" ry="5"/><points label="cat" points="1,2"/>
          <polygon label="dog" points="0,0;10,0;0,10" group_id="1"/>
          <polygon label="dog" points="20,0;30,0;20,10" group_id="1"/>
        </image><image id="1" name="a.jpg" subset="Validation" width="100" height="50"/></annotations>""",
    )
    dataset = Dataset.open(tmp_path)
    assert dataset.classes == ["dog", "cat"] and get_image_names(dataset) == {
        "train": ["images/Train/a.jpg"],
        "val": ["images/Validation/a.jpg"],
    }
    assert get_labeled_boxes(dataset) == [
        CAT,
        ("dog", [45, 15, 55, 35]),
        ("dog", [7, 8, 10, 10]),
        ("cat", [40, 20, 60, 30]),
        ("dog", [0, 0, 30, 10]),
    ]
    assert decode_instance_mask(dataset, 2)[8:10, 7:10].tolist() == [[0, 1, 1], [1, 0, 0]]


def test_cvat_for_video_is_read(tmp_path):
    write_noise_image(tmp_path / "images/frame_000000.PNG"), write_noise_image(tmp_path / "images/frame_000001.PNG")
    boxes = "".join(f'<box frame="{frame}" outside="{frame}" xtl="10" ytl="5" xbr="30" ybr="15"/>' for frame in (0, 1))
    dataset = Dataset.open(
        write_file(
            tmp_path / "annotations.xml", f'<annotations><track id="0" label="cat">{boxes}</track></annotations>'
        )
    )
    assert get_labeled_boxes(dataset) == [CAT] and len(dataset["train"]) == 2


def encode_brush(runs):
    """Encode (length, value) `runs` as Label Studio does: 8-bit words, and lengths of 3, 4, 8 or 16 bits."""
    bits = f"{sum(length for length, _ in runs):032b}00111" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    bits += "".join(f"111{length - 1:016b}{value:08b}" for length, value in runs)
    return list(int(bits + "0" * (-len(bits) % 8), 2).to_bytes((len(bits) + 7) // 8))


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_shapes_are_read(tmp_path, is_minimal):
    write_noise_image(tmp_path / "photos/my cat.jpg")
    values = [
        {"x": 10, "y": 10, "width": 20, "height": 20, "rotation": 0, "rectanglelabels": ["cat"]},
        {"x": 50, "y": 20, "width": 20, "height": 20, "rotation": 90, "rectanglelabels": ["dog"]},
        {"points": [[0, 0], [10, 0], [0, 20]], "polygonlabels": ["dog"]},
        {"format": "rle", "rle": encode_brush([(4 * 105, 0), (4 * 3, 255), (4 * 4892, 0)]), "brushlabels": ["cat"]},
        {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["nose"]},
    ]
    size, image = {"original_width": 100, "original_height": 50}, {"image": "/data/upload/3/0a1b2c3d-my%20cat.jpg"}
    results = [size | {"id": str(index), "value": value} for index, value in enumerate(values)]
    tasks = [
        {"data": image, "annotations": [{"result": results}]},
        {"data": image, "annotations": [{"result": [], "was_cancelled": True}]},
    ]
    dataset = Dataset.open(
        write_file(
            tmp_path / "project.json", [image | {"label": [size | value for value in values]}] if is_minimal else tasks
        )
    )
    assert get_labeled_boxes(dataset) == [
        CAT,
        ("dog", [40, 10, 50, 30]),
        ("dog", [0, 0, 10, 10]),
        ("cat", [5, 1, 8, 2]),
    ]
    assert len(dataset["train"]) == 1


@pytest.mark.parametrize("variant", ["version 1", "version 2", "project", "csv,", "csv;"])
def test_via_exports_are_read(tmp_path, variant):
    shapes = [
        {"name": "rect", "x": 10, "y": 5, "width": 20, "height": 10},
        {"name": "polygon", "all_points_x": [0, 10, 0], "all_points_y": [0, 0, 10]},
        {"name": "ellipse", "cx": 50, "cy": 25, "rx": 10, "ry": 5, "theta": np.pi / 2},
    ]
    write_noise_image(tmp_path / "a.jpg")
    regions = [{"shape_attributes": shape, "region_attributes": {"animal": "cat"}} for shape in shapes]
    export = {
        "a.jpg123": {
            "filename": "a.jpg",
            "size": 123,
            "regions": dict(enumerate(regions)) if variant == "version 1" else regions,
        }
    }
    if variant.startswith("csv"):
        rows = [["a.jpg", *(str(part).replace("'", '"') for part in region.values())] for region in regions]
        csv.writer(text := io.StringIO(), delimiter=variant[-1]).writerows(
            [["#filename", "region_shape_attributes", "region_attributes"], *rows]
        )
        write_file(tmp_path / "via.csv", text.getvalue())
    else:
        write_file(
            tmp_path / "via.json",
            {"_via_settings": {}, "_via_img_metadata": export} if variant == "project" else export,
        )
    assert get_labeled_boxes(tmp_path) == [CAT, ("cat", [0, 0, 10, 10]), ("cat", [45, 15, 55, 35])]


def make_block_mask(*values, dtype=np.uint8):
    mask = np.zeros(IMAGE_SIZE, dtype)
    for index, value in enumerate(values):
        mask[10:30, 20 * index : 20 * index + 10] = value
    return mask


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("images/{split}/{index}.jpg", "masks/{split}/{index}.png"),
        ("{split}/fotos/{index}.png", "{split}/karten/{index}.png"),
        ("{split}/{index}.jpg", "{split}/{index}_mask.png"),
        ("{split}/img_{index}.png", "{split}annot/mask_{index}.png"),
        ("{split}/{index}.jpg", "{split}/{index}.png"),
    ],
)
@pytest.mark.parametrize(
    ("task", "values"), [("instance", [(1,), (1, 2, 3), (1, 2)]), ("semantic", [(3,), (1, 3, 1), (2, 2)])]
)
def test_mask_pairing_and_task_inference_ignore_directory_names(tmp_path, image_template, mask_template, task, values):
    for split in ("train", "val"):
        for index, mask_values in enumerate(values):
            (
                write_noise_image(tmp_path / image_template.format(split=split, index=index)),
                write_image(tmp_path / mask_template.format(split=split, index=index), make_block_mask(*mask_values)),
            )
    dataset = Dataset.open(tmp_path)
    assert dataset.task == task and get_image_names(dataset) == {
        split: [image_template.format(split=split, index=index) for index in range(3)] for split in dataset
    }
    if task == "instance":
        assert get_labeled_boxes(dataset, "val")[1:4] == [("object", [x, 10, x + 10, 30]) for x in (0, 20, 40)]
    else:
        assert np.array_equal(dataset["val"][1].label_map, make_block_mask(1, 3, 1))


def test_ambiguous_masks_require_a_task(tmp_path):
    for index, mask_values in enumerate([(1,), (1, 2)]):
        (
            write_noise_image(tmp_path / f"images/{index}.jpg"),
            write_image(tmp_path / f"masks/{index}.png", make_block_mask(*mask_values)),
        )
    with pytest.raises(TercelError, match="--task instance or --task semantic"):
        Dataset.open(tmp_path)
    assert [
        Dataset.open(tmp_path, task=task)["train"].object_count for task in ("instance", "detection", "semantic")
    ] == [3, 3, 0]


def test_two_formats_require_the_format_setting(tmp_path):
    write_file(write_coco_dataset(tmp_path, [{"bbox": [1, 1, 5, 5]}]) / "a.xml", make_voc_xml([CAT]))
    with pytest.raises(TercelError, match=r"labels\.json.*a\.xml.*--format coco or --format voc"):
        Dataset.open(tmp_path)
    assert get_labeled_boxes(tmp_path, format="voc") == [CAT]


def test_two_label_versions_require_the_labels_setting(tmp_path):
    (
        write_noise_image(tmp_path / "a.jpg"),
        write_file(tmp_path / "old/a.xml", make_voc_xml([])),
        write_file(tmp_path / "new/a.xml", make_voc_xml([CAT])),
    )
    with pytest.raises(TercelError, match="--labels"):
        Dataset.open(tmp_path)
    assert get_labeled_boxes(tmp_path, labels="new") == [CAT]


def test_pair_lists_pair_files_with_different_stems(tmp_path):
    for split, number in (("train", 1), ("val", 2)):
        (
            write_noise_image(tmp_path / f"x/shot{number}.jpg"),
            write_image(tmp_path / f"y/truth{number}.png", make_block_mask(number)),
        )
        write_file(tmp_path / f"{split}_list.txt", f"/data/x/shot{number}.jpg\t/data/y/truth{number}.png\n")
    assert np.array_equal(Dataset.open(tmp_path)["val"][0].label_map, make_block_mask(2))
    assert get_image_names(Dataset.open(tmp_path / "train_list.txt")) == {"train": ["x/shot1.jpg"]}


def test_cityscapes_ids_are_mapped_exactly_once(tmp_path):
    write_noise_image(tmp_path / "leftImg8bit/train/ulm/ulm_0_leftImg8bit.png")
    label_ids_path = write_image(tmp_path / "gtFine/train/ulm/ulm_0_gtFine_labelIds.png", make_block_mask(7, 26, 33))
    write_image(
        tmp_path / "gtFine/train/ulm/ulm_0_gtFine_instanceIds.png",
        make_block_mask(7, 26001, 26, 33000, dtype=np.uint16),
    )
    expected = make_block_mask(1, 14, 19).astype(int) - 1
    write_image(tmp_path / "gtFine/train/ulm/ulm_0_gtFine_labelTrainIds.png", expected.astype(np.uint8))
    for _ in range(2):
        dataset = Dataset.open(tmp_path, task="semantic")
        assert np.array_equal(dataset["train"][0].label_map, expected) and (
            len(dataset.classes),
            dataset.classes[13],
        ) == (
            19,
            "car",
        )
        label_ids_path.unlink(missing_ok=True)
    dataset = Dataset.open(tmp_path, task="instance")
    assert get_labeled_boxes(dataset) == [
        ("car", [40, 10, 50, 30]),
        ("car", [20, 10, 30, 30]),
        ("bicycle", [60, 10, 70, 30]),
    ]
    assert dataset["train"][0].crowd.tolist() == [True, False, False]


def test_ade20k_classes_start_at_value_one(tmp_path):
    for directory, split in (("training", "train"), ("validation", "val")):
        write_noise_image(tmp_path / f"images/{directory}/ADE_{split}_00000001.jpg")
        write_image(tmp_path / f"annotations/{directory}/ADE_{split}_00000001.png", make_block_mask(1, 150))
    write_file(
        tmp_path / "objectInfo150.txt",
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11664\t1172\twall\n2\t0.1\t6046\t612\tbuilding, edifice\n",
    )
    dataset = Dataset.open(tmp_path)
    assert np.array_equal(dataset["val"][0].label_map, make_block_mask(1, 150).astype(int) - 1)
    assert (dataset.classes[:2], len(dataset.classes)) == (["wall", "building"], 150)


@pytest.fixture
def pascal_aug(tmp_path):
    """Write VOC (train images 1, 2; val 3, 4) and SBD (train images 2, 3, 5, 6; val 4, 7), and return their root."""
    voc_root, sbd_root = tmp_path / "data/VOCdevkit/VOC2012", tmp_path / "data/benchmark_RELEASE/dataset"
    for root, split_numbers in ((voc_root / "ImageSets/Segmentation", ("12", "34")), (sbd_root, ("2356", "47"))):
        for split, numbers in zip(("train", "val"), split_numbers, strict=True):
            write_file(root / f"{split}.txt", "".join(f"2008_00000{number}\n" for number in numbers))
    for number in range(1, 8):
        stem = f"2008_00000{number}"
        write_noise_image(voc_root / f"JPEGImages/{stem}.jpg")
        if number < 5:
            write_image(voc_root / f"SegmentationClass/{stem}.png", make_block_mask(15, 255), np.arange(768) // 3)
        if number > 1:
            write_noise_image(sbd_root / f"img/{stem}.jpg")
            for mat_type, fields in (
                ("cls", {"Segmentation": make_block_mask(8, 12)}),
                ("inst", {"Segmentation": make_block_mask(1, 2), "Categories": [[8], [12]]}),
            ):
                (sbd_root / mat_type).mkdir(exist_ok=True)
                savemat(sbd_root / f"{mat_type}/{stem}.mat", {f"GT{mat_type}": fields})
    return tmp_path / "data"


def test_pascal_aug_merges_sbd_with_voc_and_excludes_voc_val_from_training(pascal_aug):
    dataset = Dataset.open(pascal_aug, task="semantic")
    assert {name: "".join(path[-5] for path in paths) for name, paths in get_image_names(dataset).items()} == {
        "train": "12567",
        "val": "34",
    }
    assert np.array_equal(dataset["train"][2].label_map, make_block_mask(8, 12)) and dataset.classes[8] == "cat"
    assert np.unique(dataset["val"][0].label_map).tolist() == [-1, 0, 15]
    instance_dataset = Dataset.open(pascal_aug / "benchmark_RELEASE", task="instance")
    assert get_labeled_boxes(instance_dataset, "val") == [("cat", [0, 10, 10, 30]), ("dog", [20, 10, 30, 30])] * 2


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_deeplab_r101_with_the_aux_head_trains_on_a_cpu_with_a_last_batch_of_one(pascal_aug, tmp_path, precision):
    import torch

    class StatusRecorder(tercel.Callback):
        def on_epoch_end(self, status):
            self.status = status

    assert torch.backends.mkldnn.enabled
    settings = {
        "weights": "none",
        "epochs": 1,
        "batch_size": 2,
        "image_size": 48,
        "device": "cpu",
        "precision": precision,
    }
    run = tercel.train(
        pascal_aug, model="deeplabv3-r101", out=tmp_path / "run", callbacks=[recorder := StatusRecorder()], **settings
    )
    assert recorder.status.step == 3 and 0 < recorder.status.losses["aux"] < recorder.status.losses["loss"] < 20
    assert 0 <= run.scores["semantic"]["mIoU"] <= 1
