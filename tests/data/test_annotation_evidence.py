"""Readers infer the meaning of annotation values from the other fields of the file and the image bounds."""

import numpy as np
import pytest
from PIL import Image
from support.files import (
    decode_instance_mask,
    format_diagnostics,
    get_labeled_boxes,
    make_coco_document,
    make_voc_xml,
    write_coco_dataset,
    write_file,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError

BOX_WRITERS = {
    "xywh": lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1],
    "xyxy": lambda x1, y1, x2, y2: [x1, y1, x2, y2],
    "cxcywh": lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
    "yxhw": lambda x1, y1, x2, y2: [y1, x1, y2 - y1, x2 - x1],
}


def make_boxes(box_count, seed=0, max_corner=(80, 35)):
    """Return `box_count` random xyxy boxes inside a 100×50 image."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(4, max_corner, (box_count, 2))
    return np.concatenate([corners, corners + rng.integers(5, (20, 15), (box_count, 2))], 1).tolist()


def read_boxes(root, **settings):
    return [box for _, box in get_labeled_boxes(root, **settings)]


def make_triangle(x1, y1, x2, y2):
    return [[x1, y1, x2, y1, x1, y2]]


def write_yolo_dataset(root, rows_by_image, yaml_text="names: [cat]"):
    for index, rows in enumerate(rows_by_image):
        write_noise_image(root / f"images/{index:02}.jpg")
        write_file(root / f"labels/{index:02}.txt", "".join(f"0 {' '.join(map(str, row))}\n" for row in rows))
    write_file(root / "data.yaml", yaml_text)
    return root


def normalize_box(box, box_format="cxcywh"):
    return (np.array(BOX_WRITERS[box_format](*box)) / [100, 50, 100, 50]).tolist()


@pytest.mark.parametrize("box_formats", [["xywh"], ["xyxy"], ["cxcywh"], ["yxhw"], ["xywh", "xyxy"]])
def test_coco_box_format_is_inferred_from_the_segmentation(tmp_path, box_formats):
    boxes = make_boxes(12)
    annotations = [
        {"bbox": BOX_WRITERS[box_formats[index % len(box_formats)]](*box), "segmentation": make_triangle(*box)}
        for index, box in enumerate(boxes)
    ]
    assert read_boxes(write_coco_dataset(tmp_path, annotations)) == boxes


@pytest.mark.parametrize("box_formats", [["xywh"], ["xyxy"], ["xywh", "xyxy"]])
@pytest.mark.parametrize("key", ["area", "bbox_mode"])
def test_coco_box_format_is_inferred_from_area_and_bbox_mode(tmp_path, box_formats, key):
    boxes, annotations = make_boxes(12, max_corner=(30, 15)), []
    for index, (x1, y1, x2, y2) in enumerate(boxes):
        box_format = box_formats[index % len(box_formats)]
        value = (x2 - x1) * (y2 - y1) if key == "area" else int(box_format == "xywh")
        annotations.append({"bbox": BOX_WRITERS[box_format](x1, y1, x2, y2), key: value})
    assert read_boxes(write_coco_dataset(tmp_path, annotations)) == boxes


def test_a_stale_bbox_mode_is_ignored(tmp_path):
    boxes = make_boxes(12)
    assert (
        read_boxes(write_coco_dataset(tmp_path, [{"bbox": BOX_WRITERS["xywh"](*box), "bbox_mode": 0} for box in boxes]))
        == boxes
    )


@pytest.mark.parametrize("size_fields", [{}, {"width": 100, "height": 50}])
def test_corner_boxes_are_inferred_from_the_image_bounds(tmp_path, size_fields):
    boxes, images = make_boxes(30), [{"id": 1, "file_name": "a.jpg"} | size_fields]
    assert read_boxes(write_coco_dataset(tmp_path, [{"bbox": box} for box in boxes], images=images)) == boxes
    with pytest.raises(TercelError, match="--box-format xyxy"):  # `area` contradicts the bounds
        Dataset.open(
            write_coco_dataset(tmp_path, [{"bbox": box, "area": box[2] * box[3]} for box in boxes], images=images)
        )


def test_center_boxes_require_box_format_unless_many_are_clipped_to_the_border(tmp_path):
    boxes = [[70, y, 98, y + 10] for y in range(5, 10)]
    write_coco_dataset(tmp_path, [{"bbox": BOX_WRITERS["cxcywh"](*box)} for box in boxes])
    with pytest.raises(TercelError, match="--box-format cxcywh"):
        Dataset.open(tmp_path)
    assert read_boxes(tmp_path, box_format="cxcywh") == boxes
    boxes = [[70, y, 100, y + 10] for y in range(5, 20)]
    assert read_boxes(write_coco_dataset(tmp_path, [{"bbox": BOX_WRITERS["cxcywh"](*box)} for box in boxes])) == boxes


def test_amodal_boxes_are_clipped_to_the_image_bounds(tmp_path):
    boxes = [[-8, 5, 12, 20], [90, 5, 108, 20], [40, 42, 60, 57], [40, -6, 60, 9]] * 3
    root = write_coco_dataset(tmp_path, [{"bbox": BOX_WRITERS["xywh"](*box)} for box in boxes])
    assert read_boxes(root) == np.clip(boxes, 0, [100, 50, 100, 50]).tolist()


def test_categories_that_share_an_id_are_rejected(tmp_path):
    with pytest.raises(TercelError, match="'cat' and 'dog' have the same id"):
        Dataset.open(write_coco_dataset(tmp_path, [], categories=[{"id": 1, "name": "cat"}, {"id": 1, "name": "dog"}]))


@pytest.mark.parametrize("format_name", ["voc", "coco", "labelme"])
def test_swapped_axes_are_rejected_without_an_explicit_box_format(tmp_path, format_name):
    boxes = [[10 + index, 5, 70, 20] for index in range(4)]
    swapped_boxes = [[y1, x1, y2, x2] for x1, y1, x2, y2 in boxes]
    write_noise_image(tmp_path / "a.jpg")
    if format_name == "voc":
        write_file(tmp_path / "a.xml", make_voc_xml([("cat", box) for box in swapped_boxes]))
    elif format_name == "coco":
        write_file(
            tmp_path / "a.json", make_coco_document([{"bbox": BOX_WRITERS["xywh"](*box)} for box in swapped_boxes])
        )
    else:
        shapes = [{"label": "cat", "points": np.reshape(make_triangle(*box), (3, 2)).tolist()} for box in swapped_boxes]
        write_file(tmp_path / "a.json", {"shapes": shapes, "imagePath": "a.jpg"})
    with pytest.raises(TercelError, match="--axis-order yx"):
        Dataset.open(tmp_path)
    assert read_boxes(tmp_path, axis_order="yx") == boxes
    assert decode_instance_mask(Dataset.open(tmp_path, axis_order="yx"))[6, 60]
    assert read_boxes(tmp_path, axis_order="xy")[0] == [5, 10, 20, 50]


def test_yolo_coordinates_normalized_by_the_wrong_sides_are_rejected(tmp_path):
    with pytest.raises(TercelError, match="x divided by the image height"):
        Dataset.open(write_yolo_dataset(tmp_path, [[[0.9, 0.1 + index / 50, 0.6, 0.1]] for index in range(4)]))


def test_voc_sizes_instead_of_corners_are_rejected(tmp_path):
    boxes = make_boxes(30)
    (
        write_noise_image(tmp_path / "a.jpg"),
        write_file(tmp_path / "a.xml", make_voc_xml([("cat", BOX_WRITERS["xywh"](*box)) for box in boxes])),
    )
    with pytest.raises(TercelError, match="--box-format xywh"):
        Dataset.open(tmp_path)
    assert read_boxes(tmp_path, box_format="xywh") == boxes


def test_voc_nested_repeated_and_rotated_boxes_are_read(tmp_path):
    box_template = "<bndbox><xmin>{}</xmin><ymin>5</ymin><xmax>30</xmax><ymax>15</ymax></bndbox>"
    rotated_xml = "<robndbox><cx>50</cx><cy>25</cy><w>40</w><h>10</h><angle>1.5707963</angle></robndbox>"
    objects_xml = f"<object><name>a</name>{box_template.format(10)}{box_template.format(20)}</object>"
    objects_xml += f"<object><name>b</name>{rotated_xml}</object>"
    (
        write_noise_image(tmp_path / "a.jpg"),
        write_file(tmp_path / "a.xml", f"<annotation><objects>{objects_xml}</objects></annotation>"),
    )
    assert read_boxes(tmp_path) == [[10, 5, 30, 15], [20, 5, 30, 15], [45, 5, 55, 45]]


@pytest.mark.parametrize("keypoint_count", [1, 2, 4, 17])
@pytest.mark.parametrize("visibility", [None, 2, 0.93])
def test_yolo_pose_rows_without_kpt_shape_are_read_as_boxes(tmp_path, keypoint_count, visibility):
    rng, boxes = np.random.default_rng(keypoint_count), make_boxes(24)
    rows = []
    for box in boxes:
        points = (rng.uniform(box[:2], box[2:], (keypoint_count, 2)) / [100, 50]).tolist()
        rows.append(normalize_box(box) + [value for point in points for value in [*point, visibility] if value])
    dataset = Dataset.open(write_yolo_dataset(tmp_path, [rows]))
    assert read_boxes(dataset) == boxes and dataset.task == "detection"


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8, 30])
@pytest.mark.parametrize("center_range", [(0.2, 0.8), (0.35, 0.45)])
def test_yolo_polygons_of_equal_length_are_read_as_polygons(tmp_path, vertex_count, center_range):
    rng = np.random.default_rng(vertex_count)
    angles = (np.arange(vertex_count) + rng.uniform(0, 0.5, (24, vertex_count))) * 2 * np.pi / vertex_count
    offsets = np.stack([np.cos(angles), np.sin(angles)], -1) * rng.uniform(0.05, 0.1, (24, vertex_count, 1))
    polygons = rng.uniform(*center_range, (24, 1, 2)) + offsets
    dataset = Dataset.open(write_yolo_dataset(tmp_path, [polygons.reshape(24, -1).tolist()]))
    expected = np.concatenate([polygons.min(1), polygons.max(1)], 1) * [100, 50, 100, 50]
    assert dataset.task == "instance" and np.allclose(read_boxes(dataset), expected, atol=0.01)


def test_yolo_polygons_after_their_box_are_read(tmp_path):
    rows = [[0.3, 0.4, 0.2, 0.4, 0.2, 0.2, 0.4, 0.2, 0.4, 0.6, *vertex] for vertex in ([], [0.2, 0.6])]
    dataset = Dataset.open(write_yolo_dataset(tmp_path, [rows]))
    assert read_boxes(dataset) == [[20, 10, 40, 30]] * 2 and decode_instance_mask(dataset, 1).sum() == 400


@pytest.mark.parametrize(("angle", "unit"), [(90, "degrees"), (-90, "degrees"), (np.pi / 2, "radians")])
def test_yolo_angle_column_requires_a_unit_and_rotates_in_pixel_coordinates(tmp_path, angle, unit):
    write_yolo_dataset(tmp_path, [[[0.5, 0.5, 0.4, 0.2, angle]]] * 3)
    with pytest.raises(TercelError, match=r"sixth column.*--yolo-columns degrees or radians"):
        Dataset.open(tmp_path)
    assert read_boxes(tmp_path, yolo_columns=unit) == [[45, 5, 55, 45]] * 3


@pytest.mark.parametrize("layout", ["box conf", "conf box", "box id", "box conf id"])
def test_yolo_prediction_columns_are_recognized(tmp_path, layout):
    boxes = make_boxes(4)
    rows = [
        [value for key in layout.split() for value in {"box": normalize_box(box), "conf": [0.99], "id": [index]}[key]]
        for index, box in enumerate(boxes, 1)
    ]
    assert read_boxes(write_yolo_dataset(tmp_path, [rows] * 3)) == boxes * 3


def test_yolo_corner_boxes_are_inferred_from_the_image_bounds(tmp_path):
    boxes = make_boxes(30)
    assert read_boxes(write_yolo_dataset(tmp_path, [[normalize_box(box, "xyxy") for box in boxes]])) == boxes


def write_yolo_splits(root, directories, yaml_text):
    for directory in directories:
        (
            write_noise_image(root / f"images/{directory}/a.jpg"),
            write_file(root / f"labels/{directory}/a.txt", "0 .5 .5 .2 .2"),
        )
    write_file(root / "data.yaml", f"names: [cat]\n{yaml_text}")
    return root


def get_split_directories(dataset):
    return {name: [record.name.split("/")[1] for record in split.records] for name, split in dataset.items()}


@pytest.mark.parametrize(
    "yaml_text",
    [
        "train: images/day1\nval: images/day_2\ntest: images/day3",
        "train: images/day_2\nval: images/day1\ntest: images/day3",
        "train: [images/day1, images/day_2]\nval: images/day3",
        "train: images/day1\nval: day_2.txt",
        "train: images/day_1\nval: images/day_2",
    ],
)
def test_a_mistyped_train_or_val_path_is_rejected(tmp_path, yaml_text):
    with pytest.raises(TercelError, match=r"data\.yaml has paths .*day_2.*images/day2"):
        Dataset.open(write_yolo_splits(tmp_path, ["day1", "day2", "day3"], yaml_text))


def test_missing_test_path_is_a_non_fatal_diagnostic(tmp_path):
    yaml_text = "train: images/day1\nval: images/day2\ntest: images/day3"
    dataset = Dataset.open(write_yolo_splits(tmp_path, ["day1", "day2"], yaml_text))
    assert get_split_directories(dataset) == {"train": ["day1"], "val": ["day2"]}
    assert "'test: images/day3' matches no images" in " ".join(dataset.diagnostics.notes)


@pytest.mark.parametrize("val_names", [[], ["valid"]])
def test_missing_val_path_does_not_reassign_test_images(tmp_path, val_names):
    yaml_text = "train: images/day1\nval: images/val\ntest: images/day3"
    dataset = Dataset.open(write_yolo_splits(tmp_path, ["day1", "day3", *val_names], yaml_text))
    expected = {"train": ["day1"], "test": ["day3"]} | ({"val": val_names} if val_names else {})
    assert get_split_directories(dataset) == expected and "'val: images/val'" in format_diagnostics(dataset)


def make_cvat_square(label, min_xy, max_xy, attributes=""):
    points = f"{min_xy},{min_xy};{max_xy},{min_xy};{max_xy},{max_xy};{min_xy},{max_xy}"
    return f'<polygon label="{label}" points="{points}" {attributes}/>'


def write_cvat_dataset(root, *shapes):
    write_noise_image(root / "a.jpg")
    image_xml = f'<image id="0" name="a.jpg" width="100" height="50">{"".join(shapes)}</image>'
    write_file(root / "annotations.xml", f"<annotations>{image_xml}</annotations>")
    return root


@pytest.mark.parametrize(("z_order", "expected_area"), [(2, 800), (0, 900)])
def test_cvat_background_is_subtracted_only_from_masks_with_lower_z_order(tmp_path, z_order, expected_area):
    hole = make_cvat_square("Background", 20, 30, f'z_order="{z_order}"')
    dataset = Dataset.open(write_cvat_dataset(tmp_path, hole, make_cvat_square("ring", 10, 40, 'z_order="1"')))
    assert dataset.classes == ["ring"] and decode_instance_mask(dataset).sum() == expected_area


@pytest.mark.parametrize(("z_order", "top_pixel"), [(1, 12), (0, 43)])
def test_cvat_z_order_resolves_mask_overlaps(tmp_path, z_order, top_pixel):
    shapes = make_cvat_square("cat", 10, 40, f'z_order="{z_order}"'), make_cvat_square("cat", 35, 45, 'z_order="0"')
    tercel.convert(write_cvat_dataset(tmp_path / "source", *shapes), tmp_path / "masks", to="masks")
    instance_ids = np.array(Image.open(tmp_path / "masks/instance_masks/train/a.png")).diagonal()
    assert instance_ids[37] == instance_ids[top_pixel] and instance_ids[12] != instance_ids[43]


def test_cvat_video_tracks_of_one_group_are_one_object(tmp_path):
    tracks_xml = "".join(
        f'<track label="cat" {group_xml}>{make_cvat_square("", min_coordinate, min_coordinate + 10, frame_xml)}</track>'
        for min_coordinate, group_xml in [(0, 'group_id="1"'), (20, 'group_id="1"'), (40, "")]
        for frame_xml in ['frame="0"']
    )
    (
        write_noise_image(tmp_path / "frame_000000.png"),
        write_file(tmp_path / "annotations.xml", f"<annotations>{tracks_xml}</annotations>"),
    )
    assert read_boxes(tmp_path) == [[0, 0, 30, 30], [40, 40, 50, 50]]


def test_xanylabeling_shapes_and_difficult_flags_are_read(tmp_path):
    corners = [[60, 10], [60, 40], [50, 40], [50, 10]]
    shapes = [
        {"label": "a", "shape_type": "quadrilateral", "points": corners, "difficult": True},
        {"label": "a", "shape_type": "ellipse", "points": corners, "difficult": False},
        {"label": "a", "shape_type": "cuboid", "points": corners + (np.array(corners) + 5).tolist()},
    ]
    write_noise_image(tmp_path / "a.jpg"), write_file(tmp_path / "a.json", {"shapes": shapes, "imagePath": "a.jpg"})
    dataset = Dataset.open(tmp_path)
    assert read_boxes(dataset) == [[50, 10, 60, 40], [50, 10, 60, 40], [50, 10, 65, 45]]
    assert dataset["train"].annotations.difficult.tolist() == [True, False, False]
    assert int(decode_instance_mask(dataset, 1).sum()) == pytest.approx(np.pi * 5 * 15, abs=8)
    write_file(tmp_path / "a.json", {"shapes": [shapes[0] | {"shape_type": "spline"}], "imagePath": "a.jpg"})
    with pytest.raises(TercelError, match="shape_type 'spline'"):
        Dataset.open(tmp_path)


def make_result(region_id, control_name, value, **extra_fields):
    geometry = {"x": 10 * region_id, "y": 10, "width": 20, "height": 20}
    common_fields = {"id": str(region_id), "from_name": control_name, "to_name": "image"}
    return common_fields | {"original_width": 100, "original_height": 50, "value": geometry | value} | extra_fields


def write_label_studio(root, task_data, results):
    write_noise_image(root / "a.jpg"), write_noise_image(root / "b.jpg")
    write_file(root / "export.json", [{"data": task_data, "annotations": [{"result": results}]}])
    return root


def read_names_by_image(root, **settings):
    dataset = Dataset.open(root, **settings)
    split = dataset["train"]
    return {
        record.name: [dataset.classes[label] for label in split.get_annotations(index).labels]
        for index, record in enumerate(split.records)
    }


@pytest.mark.parametrize(
    ("task_data", "first_region_fields", "second_region_fields"),
    [
        ({"right": "b.jpg", "left": "a.jpg"}, {"to_name": "left"}, {"to_name": "right"}),
        ({"image2": "b.jpg", "image1": "a.jpg"}, {"to_name": "img-1"}, {"to_name": "img-2"}),
        ({"rgb": "b.jpg", "ir": "a.jpg"}, {"to_name": "x", "source": "$ir"}, {"to_name": "y"}),
        ({"pages": ["a.jpg", "b.jpg"]}, {"item_index": 0}, {"item_index": 1}),
        ({"document": [{"page": "a.jpg"}, {"page": "b.jpg"}]}, {"to_name": "page_0"}, {"to_name": "page_1"}),
    ],
)
def test_label_studio_regions_are_assigned_to_their_image(
    tmp_path, task_data, first_region_fields, second_region_fields
):
    results = [
        make_result(1, "label", {"rectanglelabels": ["cat"]}, **first_region_fields),
        make_result(2, "label", {"rectanglelabels": ["dog"]}, **second_region_fields),
    ]
    assert read_names_by_image(write_label_studio(tmp_path, task_data, results)) == {"a.jpg": ["cat"], "b.jpg": ["dog"]}


def test_label_studio_tags_that_match_no_field_require_an_explicit_setting(tmp_path):
    results = [make_result(1, "label", {"rectanglelabels": ["cat"]}, to_name="view")]
    write_label_studio(tmp_path, {"before": "a.jpg", "after": "b.jpg"}, results)
    with pytest.raises(TercelError, match=r"several images.*--image-fields"):
        Dataset.open(tmp_path)
    assert read_names_by_image(tmp_path, image_fields=["view=after"]) == {"b.jpg": ["cat"]}
    (tmp_path / "a.jpg").unlink()
    assert read_names_by_image(tmp_path) == {"b.jpg": ["cat"]}


@pytest.mark.parametrize("control_type", ["choices", "taxonomy"])
@pytest.mark.parametrize("labels", [{}, {"rectanglelabels": ["insect"]}])
def test_label_studio_per_region_choices_are_classes_unless_there_are_labels(tmp_path, control_type, labels):
    results = []
    for region_id, class_name in enumerate(["moth", "beetle"]):
        value = {control_type: [class_name if control_type == "choices" else ["insect", class_name]]}
        results += [make_result(region_id, "box", labels), make_result(region_id, "species", value)]
        results.append(make_result(region_id, "occluded", {"choices": ["no"]}))
    write_label_studio(tmp_path, {"image": "a.jpg"}, results)
    assert read_names_by_image(tmp_path) == {"a.jpg": ["insect"] * 2 if labels else ["moth", "beetle"]}
    assert read_names_by_image(tmp_path, class_attribute="species") == {"a.jpg": ["moth", "beetle"]}


def test_label_studio_json_min_choices_follow_the_region_order(tmp_path):
    boxes = [{"x": x, "y": 0, "width": 9, "height": 9, "original_width": 100, "original_height": 50} for x in (0, 50)]
    rows = [
        {"image": "a.jpg", "box": boxes, "species": ["moth", "beetle"]},
        {"image": "b.jpg", "box": boxes[:1], "species": "beetle"},
    ]
    (
        write_noise_image(tmp_path / "a.jpg"),
        write_noise_image(tmp_path / "b.jpg"),
        write_file(tmp_path / "export.json", rows),
    )
    assert read_names_by_image(tmp_path) == {"a.jpg": ["moth", "beetle"], "b.jpg": ["beetle"]}
