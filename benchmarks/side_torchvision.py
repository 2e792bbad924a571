"""The torchvision worker of run.py.

Training times only the step, on real images that are already on the device. The modes are plain (float32, as its
reference scripts run), tuned (bf16 where the hardware has it, channels last, fused SGD, cuDNN autotuning) and compiled
(tuned, and torch.compile on every dense part).
"""

import contextlib
import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from peer_accuracy import DEVICE, HAS_BF16
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rounds import HAS_GPU, RoundTimer
from torchvision.models import detection, segmentation
from torchvision.ops import FrozenBatchNorm2d, box_convert


def build_rcnn(masks, short_side, weights=None):
    """Build R50-FPN with frozen BatchNorm, stem and first stage: the standard COCO recipe."""
    body = torchvision.models.resnet50(norm_layer=FrozenBatchNorm2d)
    for name, module in body.named_modules():
        if name.endswith("bn3"):
            module.weight.fill_(0.2)  # keeps an untrained network's activations in range
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 3)
    model = (detection.MaskRCNN if masks else detection.FasterRCNN)(
        backbone, 81, min_size=short_side, max_size=short_side * 5 // 3
    )
    if weights:
        model.load_state_dict(torch.load(weights))
    return model


def build_model(job):
    if job.model.startswith("deeplab"):
        return segmentation.deeplabv3_resnet101(weights_backbone=None, aux_loss=job.work == "train")
    return build_rcnn(job.model.startswith("mask"), job.size[0], job.weights)


def read_image(path):
    return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).to(DEVICE).permute(2, 0, 1) / 255


def open_coco(data):
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(Path(data) / "train.json")


def read_samples(data, count):
    coco = open_coco(data)
    for image in coco.dataset["images"][:count]:
        objects = coco.imgToAnns[image["id"]]
        target = {
            "boxes": box_convert(torch.tensor([item["bbox"] for item in objects]), "xywh", "xyxy"),
            "labels": torch.tensor([item["category_id"] for item in objects]),
            "masks": torch.from_numpy(np.stack([coco.annToMask(item) for item in objects])),
        }
        yield (
            read_image(Path(data) / "train" / image["file_name"]),
            {key: value.to(DEVICE) for key, value in target.items()},
        )


def compute_deeplab_loss(model, images, labels):
    outputs = model(images)
    return F.cross_entropy(outputs["out"], labels) + 0.5 * F.cross_entropy(outputs["aux"], labels)


def compute_rcnn_loss(model, images, targets):
    return sum(model(images, targets).values())


def time_training(timer, job):
    tuned = torch.backends.cudnn.benchmark = job.mode != "plain"
    uses_bf16, job.untimed_steps = tuned and HAS_BF16, min(job.untimed_steps, 2)  # it has no loader
    layout = torch.channels_last if tuned else torch.contiguous_format
    model, pairs = build_model(job).to(DEVICE, memory_format=layout), itertools.cycle(read_samples(job.coco, 16))
    batches = [[*map(list, zip(*itertools.islice(pairs, job.batch), strict=True))] for _ in range(4)]
    if job.model.startswith("deeplab"):
        compute_loss = torch.compile(compute_deeplab_loss) if job.mode == "compiled" else compute_deeplab_loss
        for batch in batches:
            labels = [(item["masks"] * (item["labels"] % 21)[:, None, None]).amax(0) for item in batch[1]]
            batch[:] = torch.stack(batch[0]).contiguous(memory_format=layout), torch.stack(labels)
    else:
        compute_loss = compute_rcnn_loss
        if job.mode == "compiled":
            model.backbone.compile(), model.rpn.head.compile()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-9, 0.9, 0, 1e-4, fused=tuned)
    for batch in itertools.cycle(batches):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=uses_bf16):
            loss = compute_loss(model, *batch)
        loss.backward()
        optimizer.step()
        timer.record_step()


@torch.inference_mode()
def time_prediction(timer, job):
    model, paths = build_model(job).to(DEVICE).eval(), itertools.cycle(sorted(Path(job.data).glob("train/*.jpg")))

    def run_step():
        images = [read_image(path) for path in itertools.islice(paths, job.batch)]
        if job.model.startswith("deeplab"):
            return model((torch.stack(images) - 0.45) / 0.226)["out"].argmax(1).cpu()
        return [
            [(value > 0.5 if key == "masks" else value).cpu() for key, value in item.items()] for item in model(images)
        ]

    timer.repeat_step(run_step)


@torch.inference_mode()
def time_validation(timer, job):
    """Time validation at batch size 1 with prefetching, as torchvision's reference script does."""
    model = build_model(job).to(DEVICE).eval()

    def run_step():
        coco, results = open_coco(job.data), []
        images = coco.dataset["images"]
        with ThreadPoolExecutor(4) as pool:
            decoded = pool.map(read_image, (Path(job.data) / "train" / image["file_name"] for image in images))
            for image, pixels in zip(images, decoded, strict=True):
                predictions = model([pixels])[0]
                masks = (predictions["masks"][:, 0] > 0.5).byte().permute(0, 2, 1).contiguous().cpu().numpy().T
                columns = [
                    box_convert(predictions["boxes"], "xyxy", "xywh"),
                    predictions["scores"],
                    predictions["labels"],
                ]
                for row in zip(*(column.tolist() for column in columns), rle.encode(masks), strict=True):
                    keys = "bbox", "score", "category_id", "segmentation"
                    results.append(dict(zip(keys, row, strict=True), image_id=image["id"]))
        with contextlib.redirect_stdout(io.StringIO()):
            for iou_type in ("bbox", "segm"):
                evaluator = COCOeval(coco, coco.loadRes(results), iou_type)
                evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()

    timer.repeat_step(run_step)


if __name__ == "__main__":
    if HAS_GPU:
        torch.cuda.init()
    timer = RoundTimer()
    {"train": time_training, "predict": time_prediction, "validate": time_validation}[timer.job.work](timer, timer.job)
