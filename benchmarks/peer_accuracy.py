"""Train torchvision's models from ImageNet's ResNet-18: python benchmarks/peer_accuracy.py DATA_ROOT SET EPOCHS

SET is bccd (Faster R-CNN), pennfudan (Mask R-CNN) or camvid (DeepLabV3 with the aux head). The recipe is that of
torchvision's references: SGD, warm-up, flips. It prints the validation score and the training seconds of each epoch.

--fast speeds up the same recipe, for measuring only the score: layers in bf16 and channels last, boxes and
losses still in float32, and ROIAlign through Tercel's operator, which is tested against torchvision's.
--steps N stops after N steps and prints their mean time.
"""

import argparse
import contextlib
import io
import random
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torch.utils._pytree import tree_map
from torchvision.models import detection, segmentation

from tercel.config import DeviceConfig
from tercel.models.rcnn.pyramid import FeaturePyramid
from tercel.ops.roi_align import pool_features
from tercel.runtime.device import DeviceContext

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DeviceContext.from_config(DeviceConfig()).precision == "bf16"


def read_image(path):
    return torch.from_numpy(np.array(Image.open(path)))


def read_bccd(root, split):
    for name in (root / f"ImageSets/Main/{split}.txt").read_text().split():
        objects = ElementTree.parse(root / f"Annotations/{name}.xml").findall("object")
        sides = ("xmin", "ymin", "xmax", "ymax")
        boxes = torch.tensor([[float(item.findtext(f"bndbox/{side}")) for side in sides] for item in objects])
        labels = torch.tensor([["Platelets", "RBC", "WBC"].index(item.findtext("name")) + 1 for item in objects])
        keep = (boxes[:, 2:] > boxes[:, :2]).all(1)
        yield read_image(root / f"JPEGImages/{name}.jpg"), {"boxes": boxes[keep], "labels": labels[keep]}


def read_pennfudan(root, split):
    for name in (root / f"{split}.txt").read_text().split():
        ids = read_image(root / f"PedMasks/{name}_mask.png")
        masks = (ids == ids.unique()[1:, None, None]).byte()
        boxes = torchvision.ops.masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
        target = {"boxes": boxes, "labels": torch.ones(len(masks)).long(), "masks": masks}
        yield read_image(root / f"PNGImages/{name}.jpg"), target


def read_camvid(root, split):
    for line in (root / f"{split}.txt").read_text().splitlines():
        image, mask = line.split()
        yield read_image(root / image), {"masks": read_image(root / mask).long()}


def prepare_sample(image, target, flip=False):
    image, target = image.to(DEVICE).permute(2, 0, 1) / 255, {key: value.to(DEVICE) for key, value in target.items()}
    if flip:
        image = image.flip(2)
        if "masks" in target:
            target["masks"] = target["masks"].flip(-1)
        if "boxes" in target:
            x1, y1, x2, y2 = target["boxes"].unbind(1)
            target["boxes"] = torch.stack([image.shape[2] - x2, y1, image.shape[2] - x1, y2], 1)
    return image, target


def to_coco_records(image_id, detections):
    for index, box in enumerate(torchvision.ops.box_convert(detections["boxes"].float(), "xyxy", "xywh").tolist()):
        record = {"image_id": image_id, "category_id": int(detections["labels"][index]), "bbox": box}
        record |= {"area": box[2] * box[3], "iscrowd": 0}
        if "scores" in detections:
            record["score"] = float(detections["scores"][index])
        if "masks" in detections:
            record["segmentation"] = rle.encode(
                np.asfortranarray((detections["masks"][index].squeeze(0) > 0.5).byte().cpu())
            )
        yield record


def compute_average_precision(model, samples):
    ground_truth = [record for index, (_, target) in enumerate(samples) for record in to_coco_records(index, target)]
    detections = [
        item
        for index, sample in enumerate(samples)
        for item in to_coco_records(index, model([prepare_sample(*sample)[0]])[0])
    ]
    scores = []
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": n, "height": s[0].shape[0], "width": s[0].shape[1]} for n, s in enumerate(samples)],
            "categories": [{"id": label} for label in {record["category_id"] for record in ground_truth}],
            "annotations": [record | {"id": index} for index, record in enumerate(ground_truth, 1)],
        }
        coco.createIndex()
        for iou_type in ("bbox", "segm")[: 1 + ("masks" in samples[0][1])] if detections else ():
            evaluator = COCOeval(coco, coco.loadRes(detections), iou_type)
            evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
            scores.append(f"{iou_type} AP {evaluator.stats[0]:.3f} AP50 {evaluator.stats[1]:.3f}")
    return " ".join(scores)


def compute_mean_iou(model, samples):
    counts = 0
    for image, target in (prepare_sample(*sample) for sample in samples):
        prediction, ground_truth = model((image[None] - 0.45) / 0.226)["out"][0].argmax(0), target["masks"]
        counts += (ground_truth * 11 + prediction)[ground_truth < 11].bincount(minlength=121).view(11, 11)
    return f"mIoU {(counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).mean():.3f}"


def build_model(name):
    norm = torch.nn.BatchNorm2d if name == "camvid" else torchvision.ops.FrozenBatchNorm2d
    body = torchvision.models.resnet18(norm_layer=norm)
    body.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    if name != "camvid":
        model_type, classes = (detection.FasterRCNN, 4) if name == "bccd" else (detection.MaskRCNN, 2)
        return model_type(detection.backbone_utils._resnet_fpn_extractor(body, 3), classes, min_size=480, max_size=640)
    block = body.layer4[0]  # output stride 16
    block.conv1.stride = block.downsample[0].stride = (1, 1)
    for layer in (block.conv2, body.layer4[1].conv1, body.layer4[1].conv2):
        layer.dilation = layer.padding = (2, 2)
    body = torchvision.models._utils.IntermediateLayerGetter(body, {"layer3": "aux", "layer4": "out"})
    head = segmentation.deeplabv3.DeepLabHead(512, 11, (6, 12, 18))
    return segmentation.DeepLabV3(body, head, segmentation.fcn.FCNHead(256, 11))


def enable_bf16(module, returns_float32=False):
    forward = torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BF16)(module.forward)
    module.forward = (lambda x: tree_map(torch.Tensor.float, forward(x))) if returns_float32 else forward


def make_roi_align(size):
    def forward(features, boxes, _):
        pyramid = FeaturePyramid(list(features.values())[:4])
        padded = torch.nn.utils.rnn.pad_sequence(boxes, batch_first=True)
        offsets = range(0, padded.shape[0] * padded.shape[1], padded.shape[1])
        indices = torch.cat([torch.arange(len(part)) + offset for offset, part in zip(offsets, boxes, strict=True)])
        regions = pyramid.get_regions(padded, size, False, indices.to(DEVICE))
        return pool_features(pyramid.table, indices[:0].to(DEVICE), regions)[1].permute(0, 3, 1, 2)

    return forward


def optimize_for_speed(model):
    model.to(memory_format=torch.channels_last)
    enable_bf16(model.backbone)
    if isinstance(model, segmentation.DeepLabV3):
        enable_bf16(model.classifier, True), enable_bf16(model.aux_classifier, True)
        return
    for norm in (module for module in model.modules() if isinstance(module, torchvision.ops.FrozenBatchNorm2d)):
        norm.forward = lambda x, n=norm: F.batch_norm(x, n.running_mean, n.running_var, n.weight, n.bias, eps=n.eps)
    heads = model.roi_heads
    # Anchors take the features' type, and must stay float32.
    model.rpn.anchor_generator.register_forward_pre_hook(lambda _, args: (args[0], [x[:, :1].float() for x in args[1]]))
    enable_bf16(model.rpn.head, True), enable_bf16(heads.box_head, True)
    heads.box_roi_pool.forward = make_roi_align(7)
    if heads.has_mask():
        enable_bf16(heads.mask_head), enable_bf16(heads.mask_predictor, True)
        heads.mask_roi_pool.forward = make_roi_align(14)


def compute_loss(model, samples, semantic):
    images, targets = zip(*(prepare_sample(*sample, random.random() < 0.5) for sample in samples), strict=True)
    if not semantic:
        return sum(model(list(images), list(targets)).values())
    outputs, ground_truth = (
        model((torch.stack(images) - 0.45) / 0.226),
        torch.stack([target["masks"] for target in targets]),
    )
    return sum(
        weight * F.cross_entropy(outputs[key], ground_truth, ignore_index=11)
        for key, weight in (("out", 1), ("aux", 0.5))
    )


def main(root, name, epochs, fast, steps):
    read_split, semantic = (
        {"bccd": read_bccd, "pennfudan": read_pennfudan, "camvid": read_camvid}[name],
        name == "camvid",
    )
    train, val, model = (
        list(read_split(root / name, "train")),
        list(read_split(root / name, "val")),
        build_model(name).to(DEVICE),
    )
    if fast:
        optimize_for_speed(model)
    batch_size, lr = (4, 0.01) if semantic else (2, 0.005)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr, 0.9, weight_decay=1e-4)
    total_steps = epochs * (len(train) // batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min(1, (t + 1) / 50) * max(1 - t / total_steps, 0) ** 0.9
    )
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        random.shuffle(train)
        model.train()
        for step, offset in enumerate(range(0, len(train) - batch_size + 1, batch_size), 1):
            loss = compute_loss(model, train[offset : offset + batch_size], semantic)
            optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()
            if step == steps:
                seconds = (time.perf_counter() - start) / steps
                total_seconds = seconds * total_steps
                print(f"{name}: {seconds:.2f} s/step, {total_seconds:.0f} s for {total_steps} steps; loss {loss:.3f}")
                return
        seconds = time.perf_counter() - start
        with torch.no_grad():
            score = (
                (compute_mean_iou if semantic else compute_average_precision)(model.eval(), val)
                if not fast or epoch in (2, epochs)
                else ""
            )
        print(f"{name} epoch {epoch}/{epochs}, {seconds:.1f} s: {score}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("name", choices=["bccd", "pennfudan", "camvid"])
    parser.add_argument("epochs", type=int)
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--steps", type=int)
    main(**vars(parser.parse_args()))
