"""The COCO writer: images in SPLIT/, and annotations in annotations/instances_SPLIT.json."""

from typing import Any

import msgspec

from tercel import masks
from tercel.data.writers.base import DatasetWriter, ImageItem


def write_dataset(writer: DatasetWriter) -> None:
    dataset = writer.dataset
    categories = [{"id": id, "name": name} for id, name in zip(dataset.category_ids, dataset.classes, strict=True)]
    documents: dict[str, dict[str, Any]] = {
        split: {"info": {}, "images": [], "annotations": [], "categories": categories} for split in dataset
    }
    split_ids = ({record.id for record in split.records if isinstance(record.id, int)} for split in dataset.values())
    has_unique_ids = list(map(len, split_ids)) == list(map(len, dataset.values()))
    for item in writer.copy_images("{split}"):
        document = documents[item.split]
        image_id = item.record.id if has_unique_ids else item.index + 1
        height, width = item.size
        document["images"].append({"id": image_id, "file_name": item.name, "height": height, "width": width})
        for annotation in _encode_annotations(writer, item):
            document["annotations"].append({"id": len(document["annotations"]) + 1, "image_id": image_id} | annotation)
    for split, document in documents.items():
        writer.write_file(f"annotations/instances_{split}.json", msgspec.json.encode(document))


def _encode_annotations(writer: DatasetWriter, item: ImageItem) -> list[dict[str, Any]]:
    annotations, coco_annotations = writer.drop_classless_regions(item.annotations), []
    writer.record_difficult_flag_loss(annotations)
    for index, (x1, y1, x2, y2) in enumerate(annotations.boxes.tolist()):
        shape = masks.parse_shape(annotations.shapes[index])
        if isinstance(shape, dict) and isinstance(shape["counts"], bytes):
            shape = shape | {"counts": shape["counts"].decode()}
        bbox = [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)]
        category_id = writer.dataset.category_ids[annotations.labels[index]]
        fields = {"category_id": category_id, "bbox": bbox, "area": round(annotations.get_area(index, item.size), 4)}
        coco_annotations.append(fields | {"iscrowd": int(annotations.crowd[index]), "segmentation": shape or []})
    return coco_annotations
