"""Annotation files with common defects are repaired, or rejected with an error that names the file."""

import json
import os

import numpy as np
import pytest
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

BOX = {"bbox": [10, 5, 20, 10]}
CAT = ("cat", [10, 5, 30, 15])
BRUSH_MASK = {"bbox": [0, 0, 2, 50], "segmentation": {"size": list(IMAGE_SIZE), "counts": [0, 100, 4900]}, "iscrowd": 1}


def test_categories_match_by_name_and_keep_their_ids(tmp_path):
    for split, names in (("train", {0: "cat", 7: "dog"}), ("val", {1: "dog", 2: "cat"})):
        write_noise_image(tmp_path / split / "a.jpg")
        categories = [{"id": key, "name": name} for key, name in names.items()]
        write_file(
            tmp_path / f"{split}.json",
            make_coco_document([BOX | {"category_id": key} for key in names], categories=categories),
        )
    dataset = Dataset.open(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog"], [0, 7])
    assert (dataset["train"][0].labels.tolist(), dataset["val"][0].labels.tolist()) == ([0, 1], [1, 0])


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_roboflow_parent_category_is_dropped(tmp_path, parent):
    children = [{"id": key, "name": name, "supercategory": parent} for key, name in ((1, "cat"), (2, "dog"))]
    dataset = Dataset.open(
        write_coco_dataset(tmp_path, [BOX], categories=[{"id": 0, "name": parent, "supercategory": "none"}, *children])
    )
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog"], [1, 2])


def test_iscrowd_is_cleared_only_in_cvat_exports(tmp_path):
    dataset = Dataset.open(write_coco_dataset(tmp_path, [BRUSH_MASK | {"attributes": {"occluded": False}}]))
    assert not dataset["train"][0].crowd.any() and "CVAT" in format_diagnostics(dataset)
    with pytest.raises(TercelError, match="--crowds objects"):
        Dataset.open(write_coco_dataset(tmp_path, [BRUSH_MASK]))
    assert not Dataset.open(tmp_path, crowds="objects")["train"][0].crowd.any()
    assert Dataset.open(write_coco_dataset(tmp_path, [BRUSH_MASK, BOX]))["train"][0].crowd.tolist() == [True, False]


def test_missing_fields_get_defaults_and_declared_areas_are_kept(tmp_path):
    triangle = {"segmentation": [[0, 0, 10, 0, 0, 10]]}
    dataset = Dataset.open(write_coco_dataset(tmp_path, [BOX, triangle, BOX | {"area": 7.5}]))
    annotations = dataset["train"].annotations
    assert [annotations.get_area(index, IMAGE_SIZE) for index in range(3)] == [200, 45, 7.5]
    assert get_labeled_boxes(dataset)[1] == ("cat", [0, 0, 10, 10]) and not annotations.crowd.any()


def test_invalid_polygons_keep_their_boxes_and_have_no_mask_loss(tmp_path):
    square = [10, 5, 30, 5, 30, 15, 10, 15]
    shapes = [[[1, 2, 3, 4]], [], [[1, 2, 3, 4], square], [square, [1, 2]], None]
    dataset = Dataset.open(
        write_coco_dataset(tmp_path, [BOX | {"segmentation": shape} for shape in shapes]), task="instance"
    )
    assert get_labeled_boxes(dataset) == [CAT] * 5
    assert dataset["train"][0].masks.mean((1, 2)).tolist() == [0, 0, 1, 1, 0]
    batch = next(iter(tercel.Loader(dataset["train"], 1)))
    batch.valid[0, 2:4] = False
    assert tercel.create_model("maskrcnn-tiny", 1)(batch).losses["mask"] == 0
    with pytest.raises(TercelError, match="no masks"):
        tercel.train(write_coco_dataset(tmp_path, [BOX | {"segmentation": shapes[0]}]), model="maskrcnn-tiny")


@pytest.mark.parametrize(
    "declared_path",
    ["C:\\Users\\me\\set\\day\\a.jpg", "/home/me/day/a.jpg", "../../day/A.JPG", "http://host/day/a.jpg?v=1"],
)
def test_paths_from_other_machines_resolve_by_suffix(tmp_path, declared_path):
    write_noise_image(tmp_path / "images/day/a.jpg"), write_noise_image(tmp_path / "images/night/a.jpg")
    write_file(tmp_path / "labels.json", make_coco_document([BOX], [{"id": 1, "file_name": declared_path}]))
    assert Dataset.open(tmp_path)["train"].records[0].name == "images/day/a.jpg"
    write_file(tmp_path / "labels.json", make_coco_document([BOX], [{"id": 1, "file_name": "D:\\other\\a.jpg"}]))
    with pytest.raises(TercelError, match=r"images/day/a\.jpg, images/night/a\.jpg"):
        Dataset.open(tmp_path)


def test_a_missing_image_never_resolves_to_the_same_name_in_another_split(tmp_path):
    write_noise_image(tmp_path / "train/a.jpg"), write_noise_image(tmp_path / "val/b.jpg")
    for split in ("train", "val"):
        write_file(tmp_path / f"{split}.json", make_coco_document([BOX]))
    with pytest.raises(TercelError, match=r"val\.json names the image a\.jpg"):
        Dataset.open(tmp_path)


def test_declared_image_sizes_are_optional_but_must_match(tmp_path):
    for size in (
        {},
        {"height": 0, "width": 0},
        {"height": -1, "width": -1},
        {"height": None},
        {"height": "50", "width": 100.0},
    ):
        dataset = Dataset.open(write_coco_dataset(tmp_path, [BOX], images=[{"id": 1, "file_name": "a.jpg"} | size]))
        assert dataset["train"].sizes.tolist() == [list(IMAGE_SIZE)]
    with pytest.raises(TercelError, match=r"640×480 pixels, but a\.jpg has 100×50"):
        Dataset.open(
            write_coco_dataset(tmp_path, [BOX], images=[{"id": 1, "file_name": "a.jpg", "height": 480, "width": 640}])
        )


def test_boxes_are_sorted_clipped_and_dropped(tmp_path):
    boxes = [[30, 15, -20, -10], [90, -2, 15, 20], [5, 5, 0, 9], [200, 5, 5, 5]]
    dataset = Dataset.open(write_coco_dataset(tmp_path, [{"bbox": box} for box in boxes]))
    assert get_labeled_boxes(dataset) == [CAT, ("cat", [90, 0, 100, 18])]
    assert [len(diagnostic.places) for diagnostic in dataset.diagnostics] == [1, 1, 2]


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ([5, 60, 20, 30], "x and y swapped"),
        ([150, 70, 40, 20], "resized"),
        ([0.1, 0.2, 0.3, 0.4], "fractions of the image"),
    ],
)
def test_boxes_in_the_wrong_coordinate_system_are_rejected(tmp_path, box, cause):
    with pytest.raises(TercelError, match=cause):
        Dataset.open(write_coco_dataset(tmp_path, [{"bbox": box}] * 4))


def test_voc_decimal_coordinates_and_pixel_origin_are_detected(tmp_path):
    def read_boxes(boxes, header_xml="", **settings):
        write_file(tmp_path / "a.xml", make_voc_xml([("cat", box) for box in boxes], head=header_xml))
        return [box for _, box in get_labeled_boxes(tmp_path, **settings)]

    write_noise_image(tmp_path / "a.jpg")
    official_source = "<source><database>The VOC2007 Database</database></source>"
    assert read_boxes([(1, 1, 10, 10)], official_source) == [[0, 0, 10, 10]]
    assert (
        read_boxes([(1, 1, 10, 10)]) == read_boxes([(1, 1, 10, 10)], official_source, voc_origin=0) == [[1, 1, 10, 10]]
    )
    assert read_boxes([(0, 4.5, 10, "20,25")], official_source) == [[0, 4.5, 10, 20.25]]
    assert not Dataset.open(tmp_path)["train"].annotations.difficult.any()


def test_classes_are_inferred_and_undeclared_classes_are_reported(tmp_path):
    write_noise_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.xml", make_voc_xml([(label, CAT[1]) for label in ("dog", "cat", "Dog", "Dog", "")]))
    assert Dataset.open(tmp_path).classes == ["Dog", "cat", "dog", "object"]
    write_file(tmp_path / "label_list.txt", "dog\ncat\nobject\n")
    dataset = Dataset.open(tmp_path)
    assert dataset.classes == ["dog", "cat", "object", "Dog"] and "'Dog' with 2 objects" in format_diagnostics(dataset)


def test_via_class_attribute_is_inferred(tmp_path):
    shape = {"name": "rect", "x": 10, "y": 5, "width": 20, "height": 10}
    attributes = [
        {"note": f"n{index}", "quality": {"good": True}, "type": class_name}
        for index, class_name in enumerate(["cat", "dog"] * 2)
    ]
    regions = [{"shape_attributes": shape, "region_attributes": values} for values in attributes]
    (
        write_noise_image(tmp_path / "a.jpg"),
        write_file(tmp_path / "via.json", {"a.jpg1": {"filename": "a.jpg", "regions": regions}}),
    )
    dataset = Dataset.open(tmp_path)
    assert dataset.classes == ["cat", "dog"] and "'type'" in dataset.diagnostics.notes[0]
    assert Dataset.open(tmp_path, class_attribute="quality").classes == ["good"]


def write_yolo_dataset(root, label_text):
    (
        write_noise_image(root / "images/a.jpg"),
        write_file(root / "labels/a.txt", label_text),
        write_file(root / "data.yaml", "names: [cat, dog]"),
    )
    return root


def test_yolo_file_may_mix_boxes_and_polygons(tmp_path):
    dataset = Dataset.open(write_yolo_dataset(tmp_path, "0 .5 .5 .2 .4\n1 .1 .2 .3 .2 .3 .6 .1 .6\n"))
    assert get_labeled_boxes(dataset) == [("cat", [40, 15, 60, 35]), ("dog", [10, 10, 30, 30])]
    assert decode_instance_mask(dataset, 1).sum() == 400 and dataset["train"].annotations.has_shape().tolist() == [
        False,
        True,
    ]


def test_yolo_out_of_bounds_and_duplicate_rows_are_repaired_and_invalid_rows_rejected(tmp_path):
    assert get_labeled_boxes(write_yolo_dataset(tmp_path, "0 .93 .5 .2 .4\n0 0.93 0.5 0.2 0.4\n")) == [
        ("cat", [83, 15, 100, 35])
    ]
    for line, message in (
        ("0 50 25 20 20", "50 is not a normalized"),
        ("2 .5 .5 .2 .4", "class 2 is not among"),
        ("0 .5 .5", "3 fields"),
    ):
        with pytest.raises(TercelError, match=rf"labels/a\.txt, line 2: .*{message}"):
            Dataset.open(write_yolo_dataset(tmp_path, f"0 .5 .5 .2 .4\n{line}\n"))


def test_modified_files_invalidate_the_cache(tmp_path):
    def modify_keeping_stat(path, modify_file):
        original_stat = path.stat()
        modify_file()
        assert path.stat().st_size == original_stat.st_size
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    label_file = write_yolo_dataset(tmp_path / "yolo", "0 .5 .5 .2 .4") / "labels/a.txt"
    assert get_labeled_boxes(tmp_path / "yolo")[0][0] == "cat"
    modify_keeping_stat(label_file, lambda: write_file(label_file, "1 .5 .5 .2 .4"))
    assert get_labeled_boxes(tmp_path / "yolo")[0][0] == "dog"
    write_noise_image(tmp_path / "yolo/images/a.jpg", (100, 200))
    assert get_labeled_boxes(tmp_path / "yolo") == [("dog", [80, 30, 120, 70])]

    write_noise_image(tmp_path / "set/images/a.jpg")
    mask_path = write_image(tmp_path / "set/masks/a.bmp", np.zeros(IMAGE_SIZE, np.uint8))
    assert Dataset.open(tmp_path / "set").classes == ["0"]
    modify_keeping_stat(mask_path, lambda: write_image(mask_path, np.full(IMAGE_SIZE, 3, np.uint8)))
    assert Dataset.open(tmp_path / "set").classes == ["3"]


def test_labelme_rectangles_circles_and_groups_are_read(tmp_path):
    def make_square(x, label, group_id):
        return {
            "label": label,
            "group_id": group_id,
            "shape_type": "polygon",
            "points": [[x, 0], [x + 9, 0], [x + 9, 9], [x, 9]],
        }

    shapes = [
        {"label": "cat", "shape_type": "rectangle", "points": [[30, 15], [10, 5]]},
        {"label": "ball", "shape_type": "circle", "points": [[50, 25], [56, 33]]},
        *(make_square(*arguments) for arguments in [(0, "dog", 0), (20, "dog", 0), (40, "cat", 0), (60, "dog", None)]),
    ]
    write_noise_image(tmp_path / "a.jpg"), write_file(tmp_path / "a.json", {"shapes": shapes, "imagePath": "a.jpg"})
    dataset = Dataset.open(tmp_path)
    assert get_labeled_boxes(dataset) == [
        CAT,
        ("ball", [40, 15, 60, 35]),
        ("dog", [0, 0, 29, 9]),
        ("cat", [40, 0, 49, 9]),
        ("dog", [60, 0, 69, 9]),
    ]
    assert (
        int(decode_instance_mask(dataset, 1).sum()) == pytest.approx(314, abs=6)
        and decode_instance_mask(dataset, 2).sum() == 162
    )


def test_json_must_be_utf8_and_xml_may_declare_its_encoding(tmp_path):
    content = json.dumps(
        make_coco_document([BOX], [{"id": 1, "file_name": "猫 é.jpg"}], [{"id": 1, "name": "猫"}]), ensure_ascii=False
    )
    write_noise_image(tmp_path / "coco/猫 e\u0301.jpg")
    assert get_labeled_boxes(write_file(tmp_path / "coco/labels.json", content.encode("utf-8-sig"))) == [("猫", CAT[1])]
    for encoding in ("gbk", "utf-16"):
        with pytest.raises(TercelError, match=r"labels\.json.*UTF-8"):
            Dataset.open(write_file(tmp_path / "coco/labels.json", content.encode(encoding)).parent)
    write_noise_image(tmp_path / "voc/a.jpg")
    for encoding in ("iso-8859-1", "utf-16"):
        write_file(
            tmp_path / "voc/a.xml",
            f"<?xml version='1.0' encoding='{encoding}'?>{make_voc_xml([('é', CAT[1])])}".encode(encoding),
        )
        assert get_labeled_boxes(tmp_path / "voc") == [("é", CAT[1])]


def make_stripes(*values, dtype=np.uint8):
    return np.array(values, dtype)[np.arange(IMAGE_SIZE[1]) * len(values) // IMAGE_SIZE[1]][None].repeat(
        IMAGE_SIZE[0], 0
    )


def write_mask_dataset(root, *masks, suffix="png", **options):
    for index, mask in enumerate(masks):
        write_noise_image(root / f"images/{index}.jpg"), write_image(root / f"masks/{index}.{suffix}", mask, **options)
    return root


def test_255_is_foreground_only_in_binary_or_scaled_masks(tmp_path):
    dataset = Dataset.open(write_mask_dataset(tmp_path, make_stripes(0, 255), make_stripes(0)))
    assert np.array_equal(dataset["train"][0].label_map, make_stripes(0, 1))
    assert np.array_equal(
        Dataset.open([(make_stripes(0), make_stripes(0, 255))])["train"][0].label_map, make_stripes(0, 1)
    )
    for values, expected in (((0, 1, 255), (0, 1, -1)), ((0, 128, 255), (0, 1, 2))):
        dataset = Dataset.open(write_mask_dataset(tmp_path, make_stripes(*values), make_stripes(0)))
        assert np.array_equal(dataset["train"][0].label_map, make_stripes(*expected, dtype=int))
    with pytest.raises(TercelError, match=r"1\.png has the foreground value 1, but masks/0\.png has 255"):
        Dataset.open(write_mask_dataset(tmp_path, make_stripes(0, 255), make_stripes(0, 1)))


def test_palette_and_rgb_masks_map_to_classes(tmp_path):
    colors = [(9, 9, 90), (128, 0, 0), (0, 128, 0)]
    palette_dataset = Dataset.open(
        write_mask_dataset(tmp_path / "p", make_stripes(0, 2, 1), palette=colors), task="semantic"
    )
    assert (
        np.array_equal(palette_dataset["train"][0].label_map, make_stripes(0, 2, 1))
        and palette_dataset.colours == colors
    )
    root = write_mask_dataset(tmp_path / "c", make_stripes(*colors), make_stripes((0, 0, 0)))
    unnamed_dataset = Dataset.open(root)
    assert np.array_equal(
        np.array(unnamed_dataset.colours)[unnamed_dataset["train"][0].label_map], make_stripes(*colors)
    )
    write_file(
        root / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:9,9,90::\ndog:0,128,0::\ncat:128,0,0::\nbat:0,0,0::\n",
    )
    named_dataset = Dataset.open(root)
    assert named_dataset.classes == ["background", "dog", "cat", "bat"]
    assert (
        np.array_equal(named_dataset["train"][0].label_map, make_stripes(0, 2, 1))
        and (named_dataset["train"][1].label_map == 3).all()
    )


def test_palettes_renumbered_by_an_optimizer_are_read_by_color(tmp_path):
    write_mask_dataset(tmp_path, make_stripes(0, 1), make_stripes(0, 1), palette=[(0, 0, 0), (200, 0, 0)])
    write_image(tmp_path / "masks/1.png", make_stripes(1, 0), [(200, 0, 0), (0, 0, 0)])
    first_sample, second_sample = Dataset.open(tmp_path)["train"]
    assert np.array_equal(first_sample.label_map, second_sample.label_map)


def test_unexpected_mask_values_and_jpeg_masks_are_rejected(tmp_path):
    interpolated_mask = make_stripes(0, 1, 2, 1)
    interpolated_mask[3, 4] = 77
    with pytest.raises(TercelError, match=r"masks/1\.png has unexpected values.*77"):
        Dataset.open(write_mask_dataset(tmp_path / "a", make_stripes(0, 1, 2, 1), interpolated_mask))
    assert Dataset.open(tmp_path / "a", ignore=77).classes == ["0", "1", "2"]
    write_file(write_mask_dataset(tmp_path / "b", make_stripes(0, 1, 5)) / "classes.txt", "road\ncar\n")
    with pytest.raises(TercelError, match=r"masks/0\.png has values that classes\.txt does not list: 5"):
        Dataset.open(tmp_path / "b")
    with pytest.raises(TercelError, match=r"masks/0\.jpg is a JPEG"):
        Dataset.open(write_mask_dataset(tmp_path / "c", make_stripes(0, 255, 0), suffix="jpg"))


def test_validation_images_duplicated_in_training_are_reported(tmp_path):
    for stem in ("train/a", "train/b", "val/c", "val/d"):
        write_noise_image(tmp_path / f"{stem}.jpg"), write_file(tmp_path / f"{stem}.xml", make_voc_xml([CAT]))
    write_file(tmp_path / "val/c.jpg", (tmp_path / "train/b.jpg").read_bytes())
    assert "inflates its score (1): val/c.jpg" in format_diagnostics(Dataset.open(tmp_path))
