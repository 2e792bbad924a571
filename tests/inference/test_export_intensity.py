"""An exported model with an intensity range accepts raw pixel values and matches the source model."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import tifffile
from support.exports import IDENTITY_NETWORK

import tercel
from tercel.config import ResizeConfig
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.exporter import formats, graph
from tercel.inference.runtimes import open_session
from tercel.models.factory import make_spec

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "onnx_without_torch.py"
IMAGE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)


def export_identity_model(path, mapping, has_raw_input=True):
    """Export a network whose logits are its 8-bit input. Files of format 1 have a range but no raw input."""
    spec = replace(make_spec("deeplabv3-tiny", "rgb", None, {}), framing=ResizeConfig(mode="crop", size=96))
    mapped_spec = spec.with_pixel_mapping(mapping)
    model = graph.add_pre_and_postprocessing(
        onnx.parser.parse_model(IDENTITY_NETWORK), mapped_spec if has_raw_input else spec, True
    )
    formats.save_model(model, path, formats.build_metadata(mapped_spec, True, "fp32"))
    return path


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_exported_graph_applies_the_intensity_range_to_raw_values(tmp_path, suffix):
    path = export_identity_model(tmp_path / f"identity{suffix}", PixelMapping((29300, 29810)))
    raw_values, expected = 29300 + 2 * IMAGE.astype(np.float32), IMAGE.copy()
    raw_values[0, :5, 0], expected[0, :5, 0] = (np.nan, np.inf, -np.inf, 0, 65535), (0, 255, 0, 0, 255)
    assert np.array_equal(open_session(path, 1).run(raw_values[None])["logits"][0].transpose(1, 2, 0), expected)
    for image in (raw_values, expected):
        assert np.array_equal(tercel.load(path).predict(image).label_map, expected.argmax(2))


@pytest.mark.parametrize(
    ("mapping", "has_raw_input", "pixels"),
    [
        (PixelMapping((-900, -390)), True, IMAGE.astype(np.int16) * 2 - 900),
        (PixelMapping((-900, -390)), True, IMAGE),
        (PixelMapping((0, 1020)), False, IMAGE.astype(np.uint16) * 4),
        (PixelMapping(None, (3, 2, 1)), True, IMAGE[..., ::-1]),
    ],
)
def test_example_script_matches_the_loaded_model_on_image_files(tmp_path, monkeypatch, mapping, has_raw_input, pixels):
    path = export_identity_model(tmp_path / "identity.onnx", mapping, has_raw_input)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")
    monkeypatch.setattr(sys, "argv", ["example", str(path), str(tmp_path / "a.tif")])
    assert np.array_equal(runpy.run_path(str(EXAMPLE_PATH))["outputs"]["logits"].transpose(1, 2, 0), IMAGE)
    assert np.array_equal(tercel.load(path).predict(tmp_path / "a.tif").label_map, IMAGE.argmax(2))
