"""The Pascal VOC writer: the devkit's directory layout, with 1-based pixel coordinates."""

from collections import defaultdict
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tercel.data.writers.base import DatasetWriter


def write_dataset(writer: DatasetWriter) -> None:
    classes, split_lists = writer.dataset.classes, defaultdict(list)
    writer.write_class_list("label_list.txt", classes)
    for item in writer.copy_images("JPEGImages"):
        annotations = writer.drop_classless_regions(item.annotations)
        writer.record_change("Masks were omitted, and their boxes kept", annotations.has_shape().sum())
        writer.record_change("Crowd regions were converted to difficult annotations", annotations.crowd.sum())
        root = _add_children(Element("annotation"), filename=item.name)
        _add_children(SubElement(root, "source"), annotation="PASCAL VOC2007")
        _add_children(SubElement(root, "size"), width=item.size[1], height=item.size[0], depth=3)
        difficult_flags = annotations.difficult | annotations.crowd
        for box, label, is_difficult in zip(annotations.boxes, annotations.labels, difficult_flags, strict=True):
            element = SubElement(root, "object")
            _add_children(element, name=classes[label], pose="Unspecified", truncated=0, difficult=int(is_difficult))
            xmin, ymin, xmax, ymax = (f"{value:.3f}".rstrip("0").rstrip(".") for value in box + (1, 1, 0, 0))  # noqa: RUF005
            _add_children(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        ElementTree.indent(root)
        writer.write_file(f"Annotations/{item.stem}.xml", ElementTree.tostring(root, "utf-8"))
        split_lists[item.split].append(f"{item.stem}\n")
    for split, lines in split_lists.items():
        writer.write_file(f"ImageSets/Main/{split}.txt", "".join(lines))


def _add_children(parent: Element, **children: Any) -> Element:
    for tag, text in children.items():
        SubElement(parent, tag).text = str(text)
    return parent
