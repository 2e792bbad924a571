import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools import mask as coco_mask
from support.batches import perturb_parameters
from support.files import hash_directory, write_file, write_noise_image

import tercel
from tercel import TercelError


@pytest.fixture(scope="module")
def model(trained_run):
    return tercel.load(trained_run.path, precision="fp32")


def test_all_image_types_produce_identical_predictions(model, scenes):
    path = scenes / "val/0001.png"
    pixels, expected = np.array(Image.open(path)), model.predict(path, 0.05)
    assert len(expected) > 1
    for image in (str(path), Image.open(path), pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1) / 255):
        assert np.array_equal(model.predict(image, 0.05).boxes, expected.boxes)


def test_prediction_does_not_depend_on_other_images_in_the_batch(model, scenes):
    images = [
        scenes / "val/0001.png",
        scenes / "val/0002.png",
        np.zeros((1, 1, 3), np.uint8),
        np.zeros((150, 7350), np.uint8),
    ]
    predictions = model.predict(images, 0.05)
    assert [prediction.size for prediction in predictions] == [(128, 160), (128, 160), (1, 1), (150, 7350)]
    assert predictions[1].boxes[:5] == pytest.approx(model.predict(images[1], 0.05).boxes[:5], abs=0.01)


def test_boxes_are_in_original_image_coordinates(model, scenes):
    pixels = np.array(Image.open(scenes / "val/0001.png"))
    original_prediction, upscaled_prediction = (
        model.predict(pixels, 0.05),
        model.predict(pixels.repeat(3, 0).repeat(3, 1), 0.05),
    )
    assert upscaled_prediction.boxes == pytest.approx(original_prediction.boxes * 3, abs=0.01)


def test_prediction_supports_indexing_encoding_and_drawing(model, scenes):
    prediction = model.predict(scenes / "val/0001.png", 0.05)
    assert (np.diff(prediction.scores) <= 0).all() and prediction.masks.shape == (len(prediction), 128, 160)
    assert np.array_equal(prediction[prediction.scores > prediction.scores[1]].masks, prediction.masks[:1])
    assert prediction[1].names == [model.classes[prediction.labels[1]]]
    assert np.array_equal(coco_mask.decode(prediction.rles()).transpose(2, 0, 1), prediction.masks)
    assert (np.array(prediction.draw()) != prediction.image).any() and prediction._repr_jpeg_().startswith(b"\xff\xd8")
    empty_prediction = prediction[:0]
    assert empty_prediction.masks.shape == (0, 128, 160) and np.array_equal(empty_prediction.draw(), prediction.image)
    paddle_output = tercel.to_paddle([prediction[:2], empty_prediction, prediction[:1]])
    assert paddle_output["bbox_num"].tolist() == [2, 0, 1] and paddle_output["bbox_num"].dtype == np.int32
    assert paddle_output["bbox"][1].tolist() == [prediction.labels[1], prediction.scores[1], *prediction.boxes[1]]


def test_scoring_written_predictions_matches_evaluate(model, scenes, tmp_path):
    summary = tercel.predict(model, scenes / "val", out=tmp_path, threshold=0.05, multi_label=True)
    assert (summary.images, len(list(tmp_path.glob("*.jpg")))) == (6, 6)
    expected = tercel.evaluate(model, scenes)
    for ground_truth in (scenes, scenes / "val.json"):
        scores = tercel.score(tmp_path / "predictions.json", ground_truth)
        assert [scores[iou_type]["AP"] for iou_type in expected if iou_type != "voc"] == pytest.approx(
            [expected["box"]["AP"], expected["mask"]["AP"]], abs=1e-3
        )


def test_duplicate_stems_get_unique_outputs_and_unreadable_files_are_skipped(model, tmp_path):
    for relative_path in ("in/a/1.jpg", "in/b/1.jpg", "in/b/1.png"):
        write_noise_image(tmp_path / relative_path)
    write_file(tmp_path / "in/b/0.jpg", (tmp_path / "in/a/1.jpg").read_bytes()[:2000])
    summary = tercel.predict(model, [tmp_path / "in/a", tmp_path / "in/b"], out=tmp_path / "out", threshold=0)
    assert summary.images == 3 and len(summary.unreadable) == 1 and "0.jpg" in summary.unreadable[0]
    assert {path.relative_to(summary.path).as_posix() for path in summary.path.rglob("*.jpg")} == {
        "a/1.jpg",
        "b/1.jpg",
        "b/1-2.jpg",
    }
    file_names = {result["file_name"] for result in json.loads((summary.path / "predictions.json").read_text())}
    assert file_names == {"a/1.jpg", "b/1.jpg", "b/1.png"}


def test_drawings_never_replace_user_files(model, tmp_path):
    write_noise_image(tmp_path / "in/1.jpg")
    shutil.copytree(tmp_path / "in", tmp_path / "other")
    tercel.predict(model, tmp_path / "in", out=tmp_path / "out")
    initial_hashes = hash_directory(tmp_path)
    for source_name, output_name in (("in", "in"), ("in", "other"), ("out/1.jpg", "out")):
        with pytest.raises(TercelError, match="would be replaced"):
            tercel.predict(model, tmp_path / source_name, out=tmp_path / output_name)
    assert hash_directory(tmp_path) == initial_hashes


def test_tta_averages_class_probabilities():
    model = tercel.Model(perturb_parameters(tercel.create_model("deeplabv3-tiny", 5)), precision="fp32")
    image = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)

    def predict_probabilities(pixels):
        batch = next(iter(tercel.Loader([(pixels, [], [])], 1))).to(model.predictor.device_context.device)
        logits = model.predictor.network.predict(batch).semantic_logits
        return F.interpolate(logits, (64, 96), mode="bilinear")[0].softmax(0)

    expected = predict_probabilities(image) + predict_probabilities(image[:, ::-1]).flip(2)
    assert np.array_equal(model.predict(image, flip=True).label_map, expected.argmax(0).cpu())
    assert model.predict(image[:50, :70], scales=(0.5, 1.5)).label_map.shape == (50, 70)
