"""The inputs of run.py: 16 COCO images with their labels, and R-CNN weights trained on them."""

import itertools
import json
import os

import cv2
import numpy as np
import timm
import torch
from peer_accuracy import optimize_for_speed
from rounds import HAS_GPU
from side_torchvision import DEVICE, build_rcnn, compute_rcnn_loss, read_samples

import tercel

SOURCE_IMAGE_COUNT, MEAN_OBJECT_COUNT = 16, 7
TRAINING_STEPS, TRAINING_SIZE = (400, (800, 1333)) if HAS_GPU else (60, (320, 400))


def prepare_dataset(root, work_directory, count, size=None, to=None):
    """Return a COCO directory of `count` images, resized to `size` and converted to the format `to` if given.

    It uses the images whose object count is nearest to COCO's mean, repeated as hard links.
    """
    directory = work_directory / "-".join(map(str, ["images", count, *(size or ())]))
    if not directory.exists():
        _write_dataset(root / "coco_tiny", directory, count, size, 20 if to == "masks" else 80)
    if to and not (converted := directory.with_name(f"{directory.name}-{to}")).exists():
        tercel.convert(directory, converted, to=to)
    return directory.with_name(f"{directory.name}-{to}") if to else directory


def _write_dataset(source, directory, count, size, class_count):
    coco = json.loads((source / "annotations/instances_train2017.json").read_text())
    category_ids = {category["id"]: index % class_count + 1 for index, category in enumerate(coco["categories"])}
    objects = {image["id"]: [] for image in coco["images"]}
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]] += [] if annotation["iscrowd"] else [annotation]
    selected = sorted(coco["images"], key=lambda image: abs(len(objects[image["id"]]) - MEAN_OBJECT_COUNT))[
        :SOURCE_IMAGE_COUNT
    ]
    (directory / "train").mkdir(parents=True)
    images, annotations = [], []
    for index, image in zip(range(count), itertools.cycle(selected)):
        height, width = size or (image["height"], image["width"])
        factor, name = np.array([width / image["width"], height / image["height"]]), f"{index:05}.jpg"
        if index < SOURCE_IMAGE_COUNT:
            pixels = cv2.imread(str(source / "train2017" / image["file_name"]))
            cv2.imwrite(
                str(directory / "train" / name), cv2.resize(pixels, (width, height)), [cv2.IMWRITE_JPEG_QUALITY, 90]
            )
        else:
            os.link(directory / f"train/{index % SOURCE_IMAGE_COUNT:05}.jpg", directory / "train" / name)
        images.append({"id": index, "file_name": name, "height": height, "width": width})
        for annotation in objects[image["id"]]:
            box, *parts = (
                (np.reshape(xy, (-1, 2)) * factor).ravel().tolist()
                for xy in (annotation["bbox"], *annotation["segmentation"])
            )
            ids = {
                "id": len(annotations) + 1,
                "image_id": index,
                "category_id": category_ids[annotation["category_id"]],
            }
            annotations.append(
                ids | {"bbox": box, "segmentation": parts, "iscrowd": 0, "area": annotation["area"] * factor.prod()}
            )
    categories = [{"id": index, "name": str(index)} for index in range(1, class_count + 1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / "train.json").write_text(json.dumps(content))


def prepare_trained_weights(root, work_directory, model, use_imagenet):
    """Return a torchvision weights file for both workers, trained so that its proposals overlap the objects."""
    if not (work_directory / "maskrcnn-r50.pth").exists():
        torch.manual_seed(0)
        network = build_rcnn(True, TRAINING_SIZE[0]).to(DEVICE)
        if use_imagenet:
            weights = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).state_dict()
            network.backbone.body.load_state_dict(weights)
        optimize_for_speed(network)
        pairs = itertools.cycle(
            read_samples(prepare_dataset(root, work_directory, SOURCE_IMAGE_COUNT, TRAINING_SIZE), SOURCE_IMAGE_COUNT)
        )
        optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], fused=True)
        for step in range(TRAINING_STEPS):
            optimizer.param_groups[0]["lr"] = 2e-4 * min((step + 1) / 10, 1)
            optimizer.zero_grad()
            compute_rcnn_loss(network, *map(list, zip(*itertools.islice(pairs, 2), strict=True))).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
        state = network.cpu().state_dict()
        torch.save(
            {name: value for name, value in state.items() if "mask" not in name}, work_directory / "fasterrcnn-r50.pth"
        )
        torch.save(state, work_directory / "maskrcnn-r50.pth")
    return work_directory / f"{model}.pth"
