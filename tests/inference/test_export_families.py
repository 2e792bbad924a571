"""Export of every family. These tests are slow, because each trace takes up to a minute."""

import numpy as np
import onnx
import pytest
from support.exports import (
    assert_predictions_close,
    condition_weights,
    make_images,
    save_onnx_model,
    suppress_class_logits,
)

import tercel

pytestmark = pytest.mark.slow

V2_SETTINGS = {"head_norm": "frozen", "rpn_convs": 2, "box_convs": 4, "box_layers": 1}
VARIANTS = {
    "torchvision v2": ("maskrcnn-tiny", V2_SETTINGS | {"aligned": False, "round_anchors": True}),
    "group norm": ("fasterrcnn-mobilenet", {"head_norm": "group", "image_size": 128}),
    "csp backbone": ("ppyoloeplus-s", {"image_size": 150}),
    "deeplab": ("deeplabv3-tiny", {}),
    "imported deeplab": ("deeplabv3-tiny", {"torchvision_grid": True}),
    "decoder": ("deeplabv3plus-tiny", {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_formats_match_the_source_at_any_image_and_batch_size(variant, tmp_path):
    preset_name, overrides = VARIANTS[variant]
    network = condition_weights(tercel.create_model(preset_name, 3, weights="none", **overrides))
    source_model, path = tercel.load(network, precision="fp32", device="cpu"), tercel.export(network, out=tmp_path).path
    for exported_model in (tercel.load(path), tercel.load(save_onnx_model(onnx.load(path), tmp_path / "model.xml"))):
        for image_size, batch_size in ((64, 64), 1), ((40, 300), 3), ((190, 130), 3):
            images = make_images(source_model.predictor.get_input_size(image_size), batch_size)
            for expected, actual in zip(
                source_model.predict(images, 0.06), exported_model.predict(images, 0.06), strict=True
            ):
                assert_predictions_close(expected, actual)


def test_faster_rcnn_candidates_without_nms_match_the_source_after_nms(tmp_path):
    network = condition_weights(tercel.create_model("fasterrcnn-tiny", 3, weights="none"))
    exported_model, (image,) = tercel.load(tercel.export(network, out=tmp_path, nms=False)), make_images((128, 150), 1)
    assert exported_model.predictor.session.run(image[None])["boxes"].shape == (1, 300, 4)
    assert_predictions_close(
        tercel.load(network, precision="fp32", device="cpu").predict(image, 0.06), exported_model.predict(image, 0.06)
    )


def test_trained_mask_rcnn_keeps_its_score_and_handles_zero_detections(trained_run, scenes, tmp_path):
    result = tercel.export(trained_run, out=tmp_path, data=scenes)
    assert abs(result.score_change) < 0.005
    empty_model = suppress_class_logits(onnx.load(result.path))
    for file_name in ("empty.onnx", "empty.xml"):
        outputs = tercel.load(save_onnx_model(empty_model, tmp_path / file_name)).predictor.session.run(
            np.stack(make_images((99, 140), 3))
        )
        assert outputs["count"].tolist() == [0, 0, 0]
        assert outputs["masks"].shape == (3, 100, 28, 28) and not outputs["masks"].any()


@pytest.mark.parametrize(("preset_name", "format"), [("maskrcnn-tiny", "openvino"), ("deeplabv3-tiny", "onnx")])
def test_int8_calibrates_on_the_run_dataset_and_its_reported_score_matches_eval(preset_name, format, scenes, tmp_path):
    data = scenes
    if "deeplab" in preset_name:
        data = tercel.convert(scenes, tmp_path / "masks", to="masks").path
    run = tercel.train(data, model=preset_name, epochs=20, val_interval=20, out=tmp_path / "run")
    result = tercel.export(run, format, precision="int8")
    assert result.path.parent == run.path and result.path.stem == "best-int8"
    weights_path = result.path.with_suffix(".bin") if format == "openvino" else result.path
    assert weights_path.stat().st_size < 0.6 * (run.path / "best.safetensors").stat().st_size
    assert result.scores == tercel.evaluate(result, data) and result.score_change > -0.1
