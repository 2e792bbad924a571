"""Run a file from `tercel export` with only onnxruntime, NumPy and Pillow.

python onnx_without_torch.py best.onnx image.jpg

A model that was trained on images of more than 8 bits, or with --bands, also needs tifffile or OpenCV to read them.
"""

import argparse
import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read_rgb_image(path):
    """Return upright (H, W, 3) uint8 pixels."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):  # Pillow would clip its values to [0, 255].
        sys.exit(f"{path} has more than 8 bits, but the model was trained on 8-bit images. Use `tercel predict`.")
    return np.asarray(image.convert("RGB"))


def read_raw_values(path, bands):
    """Return (H, W, 3) pixels at their original bit depth. `bands` are numbered from 1."""
    if path.lower().endswith((".tif", ".tiff")):
        import tifffile

        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else np.atleast_3d(page.asarray())
            if "GDAL_NODATA" in page.tags and pixels.dtype != np.uint8:
                pixels = np.where(pixels == page.nodata, np.nan, pixels)
    else:
        import cv2

        pixels = cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    bands = bands or ([1, 2, 3] if pixels.shape[2] >= 3 else [1])
    return pixels[..., np.resize(bands, 3) - 1]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("image")
arguments = parser.parse_args()

session = onnxruntime.InferenceSession(arguments.model)
metadata = session.get_modelmeta().custom_metadata_map
classes, spec = json.loads(metadata["classes"]), json.loads(metadata["spec"])
black, white, bands = spec.get("black", 0), spec.get("white"), spec.get("bands")
image = read_raw_values(arguments.image, bands) if white is not None or bands else read_rgb_image(arguments.image)

if session.get_inputs()[0].type == "tensor(float)":  # The file maps raw values. An 8-bit image is already mapped.
    image = (np.linspace(black, white, 256)[image] if image.dtype == np.uint8 else image).astype(np.float32)
elif image.dtype != np.uint8 and white is not None:  # Files of format 1 leave the mapping to the caller.
    image = np.nan_to_num(image * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8)

names = [output.name for output in session.get_outputs()]
outputs = {name: batch[0] for name, batch in zip(names, session.run(names, {"images": image[None]}), strict=True)}

if "label_map" in outputs:
    for label, pixel_count in zip(*np.unique(outputs["label_map"], return_counts=True), strict=True):
        print(f"{classes[label]}: {pixel_count} pixels")
else:
    for index in np.flatnonzero(outputs["scores"] > float(metadata["threshold"])):
        x1, y1, x2, y2 = outputs["boxes"][index].round().astype(int)
        line = f"{classes[outputs['labels'][index]]} {outputs['scores'][index]:.2f} at {x1} {y1} {x2} {y2}"
        if "masks" in outputs:  # probabilities, to resize to the box
            mask = Image.fromarray(outputs["masks"][index]).resize((max(x2 - x1, 1), max(y2 - y1, 1)), Image.BILINEAR)
            line += f", {(np.asarray(mask) >= 0.5).sum()} pixels"
        print(line)
