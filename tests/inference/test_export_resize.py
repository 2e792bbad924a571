"""Compare the resize of an exported graph with OpenCV's, using a network whose logits equal its input."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
from support.exports import IDENTITY_NETWORK, save_onnx_model

from tercel import Sample
from tercel.config import ResizeConfig
from tercel.data.transforms import functional
from tercel.exporter import graph
from tercel.inference.runtimes import open_session
from tercel.models.factory import make_spec

EDGE_CASE_SIZES = [(1, 1), (1, 700), (96, 96), (192, 192), (193, 193), (64, 107), (192, 193), (2300, 3100)]


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize("mode", ["fit", "stretch", "crop"])
def test_graph_resize_matches_the_training_resize(mode, suffix, tmp_path):
    spec = replace(make_spec("deeplabv3-tiny", "rgb", None, {}), framing=ResizeConfig(mode=mode, size=96))
    path = save_onnx_model(
        graph.add_pre_and_postprocessing(onnx.parser.parse_model(IDENTITY_NETWORK), spec, True),
        tmp_path / f"identity{suffix}",
    )
    session, rng = open_session(path, 1), np.random.default_rng(0)
    for size in [
        *EDGE_CASE_SIZES[: -1 if mode == "crop" else None],
        (40, 2500),
        *map(tuple, rng.integers(2, 600, (12, 2)).tolist()),
    ]:
        images = rng.integers(0, 256, (1 + (max(size) < 300), *size, 3), np.uint8)
        outputs = session.run(images)
        expected = functional.resize(Sample(image=images[-1]), functional.get_resized_size(spec.framing, size)).image
        actual = outputs["logits"][-1].transpose(1, 2, 0)
        assert actual.shape == expected.shape and abs(actual - expected).max() <= 1, size
        expected_label_map = functional.resize_label_map(actual.argmax(2).astype(np.int16), size)
        assert (outputs["label_map"][-1] == expected_label_map).mean() > 0.9, (
            size
        )  # a center on a pixel boundary can round either way
