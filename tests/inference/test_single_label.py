from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from support.simulated import make_evaluator
from torchvision.ops import box_iou

import tercel
from tercel import Prediction
from tercel.inference.single_label import find_overlapping_classes, select_labels
from tercel.models.config import PostprocessConfig
from tercel.models.factory import make_spec

SPEC = make_spec("ppyoloe-tiny", ["person", "rider", "dog"], 64, {})
BOX, SHIFTED_BOX, DISTANT_BOX = [0, 0, 40, 40], [2, 0, 42, 40], [100, 100, 140, 140]


def make_prediction(boxes, labels, mask_crops=None):
    scores = np.linspace(0.9, 0.1, len(labels), dtype=np.float32)
    boxes, labels = np.float32(boxes).reshape(-1, 4), np.int64(labels)
    return Prediction(
        size=(200, 200), classes=SPEC.classes, boxes=boxes, scores=scores, labels=labels, mask_crops=mask_crops
    )


def make_random_prediction(seed, has_masks=False):
    rng = np.random.default_rng(seed)
    boxes = rng.integers(3, size=(40, 1)) * 30 + np.array([10, 10, 50, 50]) + rng.normal(0, 4, (40, 4))
    return make_prediction(boxes, rng.integers(3, size=40), rng.random((40, 4, 4), np.float32) if has_masks else None)


@pytest.mark.parametrize(
    ("spec_changes", "multi_label", "expected_labels"),
    [
        ({}, None, [0, 2]),
        ({}, True, [0, 2, 1, 2]),
        ({"overlapping_classes": ((0, 1),)}, None, [0, 1, 2]),  # the suppressed dog does not suppress the rider
        ({"overlapping_classes": ((0, 1),)}, False, [0, 2]),
        ({"overlapping_classes": None}, None, [0, 2, 1, 2]),
        ({"source": "torchvision"}, None, [0, 2, 1, 2]),
        ({"source": "torchvision"}, False, [0, 2]),
    ],
)
def test_spec_and_multi_label_determine_the_labels(spec_changes, multi_label, expected_labels):
    prediction = make_prediction([BOX, SHIFTED_BOX, BOX, DISTANT_BOX], [0, 2, 1, 2])
    assert select_labels(prediction, replace(SPEC, **spec_changes), multi_label).labels.tolist() == expected_labels


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("max_dense_count", [0, 256])
def test_selection_matches_a_dense_greedy_reference(monkeypatch, seed, max_dense_count):
    monkeypatch.setattr("tercel.inference.single_label._MAX_DENSE_COUNT", max_dense_count)
    prediction, expected_indices = make_random_prediction(seed), []
    boxes, labels = torch.from_numpy(prediction.boxes), prediction.labels
    ious = box_iou(boxes, boxes)
    for index in range(len(prediction)):
        conflicting_indices = [
            other_index for other_index in expected_indices if {labels[other_index], labels[index]} in ({0, 2}, {1, 2})
        ]
        if all(ious[index, other_index] < 0.7 for other_index in conflicting_indices):
            expected_indices.append(index)
    selected_prediction = select_labels(prediction, replace(SPEC, overlapping_classes=((0, 1),)))
    assert (
        len(selected_prediction) < len(prediction)
        and selected_prediction.scores.tolist() == prediction.scores[expected_indices].tolist()
    )


def test_selection_needs_no_nms_config(monkeypatch):
    monkeypatch.setattr(type(SPEC.architecture), "postprocessing", PostprocessConfig(nms_iou=None))
    assert select_labels(make_prediction([BOX, BOX, SHIFTED_BOX], [0, 2, 0]), SPEC).labels.tolist() == [0, 0]


def test_crossing_masks_in_one_box_are_separate_instances():
    diagonal = np.eye(8, dtype=np.float32)
    prediction = make_prediction([BOX] * 3, [0, 1, 2], np.array([diagonal, diagonal[::-1], diagonal]))
    assert select_labels(prediction, SPEC).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("image_count", "overlap_count", "expected_pairs"),
    [(50, 0, ()), (50, 1, ()), (50, 5, ((0, 1),)), (3, 1, ((0, 1),)), (500, 3, ())],
)
def test_overlapping_classes_are_inferred_from_the_annotations(image_count, overlap_count, expected_pairs):
    nested_box = [5, 5, 15, 15]
    ground_truth = [
        (np.array([SHIFTED_BOX if index < overlap_count else DISTANT_BOX, BOX, nested_box]), np.array([1, 0, 2]))
        for index in range(image_count)
    ]
    assert find_overlapping_classes(make_evaluator(SPEC.classes, ground_truth, []).ground_truth) == expected_pairs


@pytest.mark.parametrize("settings", [{}, {"flip": True, "scales": [1, 1.5]}, {"slice_size": 64}])
def test_predict_and_stream_assign_one_label_per_object(settings):
    def count_duplicates(prediction):
        boxes, labels = torch.from_numpy(prediction.boxes), prediction.labels
        ious = box_iou(boxes, boxes).numpy()
        return sum(
            ious[first_index, second_index] > 0.71 and labels[first_index] != labels[second_index]
            for first_index, second_index in combinations(range(len(labels)), 2)
        )

    torch.manual_seed(0)
    model = tercel.Model(tercel.create_model("fasterrcnn-tiny", SPEC.classes, image_size=64))
    image = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    assert count_duplicates(model.predict(image, 0, multi_label=True, **settings)) > 0
    for prediction in (model.predict(image, 0, **settings), *model.stream([image], 0, **settings)):
        assert len(prediction) > 0 and count_duplicates(prediction) == 0


@pytest.mark.parametrize(("suffix", "runtime"), [(".onnx", "onnxruntime"), (".xml", "openvino")])
@pytest.mark.parametrize("has_masks", [False, True])
def test_exported_graph_matches_select_labels(tmp_path, suffix, runtime, has_masks):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip(runtime)
    from tercel.exporter.builder import GraphBuilder
    from tercel.exporter.single_label import write_single_label
    from tercel.inference.runtimes import import_openvino, open_session

    def stack_outputs(predictions):
        """Pad each prediction to 50 instances, as the network does."""
        fields = {"boxes": "boxes", "scores": "scores", "labels": "labels"} | (
            {"masks": "mask_crops"} if has_masks else {}
        )
        arrays = {name: [getattr(prediction, field) for prediction in predictions] for name, field in fields.items()}
        return {"count": np.int64([*map(len, predictions)])} | {
            name: np.stack([np.pad(row, [(0, 50 - len(row))] + [(0, 0)] * (row.ndim - 1)) for row in rows])
            for name, rows in arrays.items()
        }

    spec, builder = replace(SPEC, overlapping_classes=((0, 1),)), GraphBuilder()
    predictions = [make_random_prediction(seed, has_masks)[:length] for seed, length in enumerate((40, 25, 0))]
    for name, array in (network_outputs := stack_outputs(predictions)).items():
        value = builder.Gather(builder.add_constant(array), "images")
        builder.add_output(name, value, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), [*array.shape[1:]])
    write_single_label(builder, spec)
    inputs = [onnx.helper.make_tensor_value_info("images", onnx.TensorProto.INT64, ["batch"])]
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(builder.nodes, "test", inputs, builder.outputs),
        opset_imports=[onnx.helper.make_opsetid("", 18)],
    )
    path = tmp_path / f"model{suffix}"
    if runtime == "openvino":
        openvino = import_openvino()
        openvino.save_model(openvino.Core().read_model(model.SerializeToString()), path, compress_to_fp16=False)
    else:
        onnx.save(model, path)
    expected = stack_outputs([select_labels(prediction, spec) for prediction in predictions])
    expected |= {f"all_{name}": array for name, array in network_outputs.items()}
    np.testing.assert_equal(open_session(path, 1).run(np.arange(3)), expected)


def test_training_stores_the_overlapping_classes(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3), dtype=np.uint8)
    samples = [(image, [BOX, SHIFTED_BOX, [45, 45, 60, 60]], [0, 2, 1]) for image in images]
    run = tercel.train(samples, model="ppyoloe-tiny", out=tmp_path, epochs=1, image_size=64, val=False)
    assert tercel.load(run).spec.overlapping_classes == ((0, 2),)
