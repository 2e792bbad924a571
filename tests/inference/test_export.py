"""Export of the family that is fastest to trace. `test_export_families.py` covers the other families."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import torch
from PIL import Image
from support.exports import (
    assert_predictions_close,
    cache_traces,
    condition_weights,
    make_images,
    save_onnx_model,
    suppress_class_logits,
)
from torchvision.ops import batched_nms

import tercel
from tercel import TercelError
from tercel.cli.main import run
from tercel.data.synthetic import CLASSES
from tercel.exporter import tracing
from tercel.inference.runtimes import import_openvino
from tercel.models.pretrained import get_weights_directory

ROOT = Path(__file__).parents[2]
CLASS_NAMES = [*CLASSES[:2], 'a "b" & <c> {d,e} é']


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    network = condition_weights(tercel.create_model("ppyoloe-tiny", CLASS_NAMES, weights="none", image_size=96))
    return tercel.Model(network).save(tmp_path_factory.mktemp("weights") / "custom.safetensors")


@pytest.fixture(scope="module")
def source_model(weights):
    return tercel.load(weights, device="cpu", precision="fp32")


@pytest.fixture(scope="module", autouse=True)
def trace_cache():
    with cache_traces():
        yield


@pytest.fixture(scope="module")
def exported_paths(weights, trace_cache, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("exports")
    return {format: tercel.export(weights, format, out=output_directory).path for format in ("onnx", "openvino")}


@pytest.fixture(params=["onnx", "openvino"])
def path(exported_paths, request):
    return exported_paths[request.param]


@pytest.mark.parametrize(("size", "batch_size"), [((96, 96), 1), ((192, 96), 3), ((288, 384), 3)])
def test_boxes_match_the_source_at_other_image_and_batch_sizes(source_model, path, size, batch_size):
    images = [image.repeat(size[0] // 96, 0).repeat(size[1] // 96, 1) for image in make_images((96, 96), batch_size)]
    exported_model = tercel.load(path)
    assert exported_model.predictor.session.run(np.stack(images))["boxes"].shape == (batch_size, 100, 4)
    for expected, actual in zip(source_model.predict(images, 0), exported_model.predict(images, 0), strict=True):
        assert_predictions_close(expected, actual)


def test_empty_prediction_has_padded_outputs_and_a_zero_count(exported_paths, path, tmp_path):
    empty_model = tercel.load(
        save_onnx_model(suppress_class_logits(onnx.load(exported_paths["onnx"])), tmp_path / path.name)
    )
    outputs = empty_model.predictor.session.run(np.stack(make_images((50, 70), 3)))
    assert outputs["count"].tolist() == [0, 0, 0]
    assert outputs["boxes"].shape == (3, 100, 4) and not outputs["boxes"].any() and not outputs["scores"].any()
    assert len(empty_model.predict(make_images((50, 70), 1)[0], 0)) == 0


def test_session_is_thread_safe(path):
    session, batches = tercel.load(path).predictor.session, [image[None] for image in make_images((96, 96), 4)] * 10
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(session.run, batches)), list(map(session.run, batches)))


def test_metadata_has_the_spec_and_no_local_paths(source_model, path):
    exported_model = tercel.load(path)
    metadata = exported_model.predictor.session.metadata
    assert exported_model.spec == source_model.spec and json.loads(metadata["classes"]) == CLASS_NAMES
    assert "RGB" in metadata["preprocessing"] and metadata["nms"] == "true"
    assert b".py" not in path.read_bytes()[:300_000] and str(ROOT).encode() not in path.read_bytes()


def test_openvino_is_accurate_at_its_default_precision(source_model, exported_paths):
    """The default is bf16 if the CPU supports it, and bf16 cannot represent this image's pixel coordinates."""
    image = make_images((96, 96), 1)[0].repeat(3, 0).repeat(31, 1)
    compiled_model = import_openvino().Core().compile_model(exported_paths["openvino"], "CPU")
    expected, actual = source_model.predict(image, 0), compiled_model(image[None])
    box_errors = abs(expected.boxes[:10, None] - actual["boxes"][0]).max(2).min(1)
    assert np.median(box_errors) < 31 and abs(expected.scores[0] - actual["scores"][0, 0]) < 0.1


def test_example_runs_without_torch_and_matches_the_source(source_model, exported_paths, tmp_path):
    image_path = tmp_path / "image.png"
    Image.fromarray(make_images((96, 96), 1)[0].repeat(2, 1)).save(image_path)
    script = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
    example_path = ROOT / "examples/onnx_without_torch.py"
    command = [sys.executable, "-X", "utf8", "-c", script, example_path, exported_paths["onnx"], image_path]
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    expected = source_model.predict(image_path, 0.5)
    assert len(lines) == len(expected) > 0 and lines[0].startswith(expected.names[0])
    np.testing.assert_allclose([*map(int, lines[0].split()[-4:])], expected.boxes[0], atol=0.6)


def test_eval_and_predict_accept_the_printed_path_and_nothing_is_overwritten(weights, scenes, tmp_path, capfd):
    (tmp_path / "custom.bin").write_text("existing")
    assert run(["export", str(weights), "--format", "openvino", "--out", str(tmp_path), "--json"]) == 0
    stdout, stderr = capfd.readouterr()
    path = json.loads(stdout)["path"]
    assert len(stderr.splitlines()) == 2 and (tmp_path / "custom.bin").read_text() == "existing"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["custom-2.bin", "custom-2.xml", "custom.bin"]
    assert run(["eval", path, str(scenes), "--json"]) == 0
    assert "AP" in json.loads(capfd.readouterr().out)["box"]
    assert run(["predict", path, str(scenes), "--out", str(tmp_path / "predicted"), "--flip"]) == 0
    assert json.loads((tmp_path / "predicted/predictions.json").read_text())
    with pytest.raises(TercelError, match=r"custom\.bin exists"):
        tercel.export(weights, "openvino", out=tmp_path / "custom.xml")


def test_published_weights_export_to_the_working_directory(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    get_weights_directory().mkdir(parents=True)
    cached_path = Path(shutil.copy(weights, get_weights_directory()))
    assert tercel.export(tercel.load(cached_path)).path == Path("ppyoloe-tiny.onnx")
    assert (tmp_path / "ppyoloe-tiny.onnx").is_file() and list(get_weights_directory().iterdir()) == [cached_path]


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil cannot list memory maps on macOS")
def test_loaded_models_keep_no_files_open(weights, exported_paths, tmp_path):
    """Windows cannot replace a file that is open or memory-mapped."""
    for file in (weights, *exported_paths["onnx"].parent.iterdir()):
        shutil.copy(file, tmp_path)
    models = [tercel.load(tmp_path / file.name) for file in (weights, *exported_paths.values())]
    open_files = [*psutil.Process().memory_maps(), *psutil.Process().open_files()]
    assert models and not [file.path for file in open_files if tmp_path.name in file.path]


def test_an_export_that_differs_from_its_model_is_not_written(weights, tmp_path, monkeypatch):
    trace = tracing.trace_network
    monkeypatch.setattr(tracing, "trace_network", lambda network, nms: suppress_class_logits(trace(network, nms)))
    with pytest.raises(TercelError, match="nothing was written"):
        tercel.export(weights, out=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_int8_warns_about_a_large_score_drop(weights, source_model, tmp_path, monkeypatch, capfd):
    images = make_images((96, 96), 3)
    pairs = zip(images, source_model.predict(images, 0), strict=True)
    samples = [(image, prediction.boxes, prediction.labels) for image, prediction in pairs]
    monkeypatch.setattr("tercel.api.exporting.MAX_SCORE_LOSS", {"int8": 0})
    result = tercel.export(weights, out=tmp_path, precision="int8", data=samples)
    assert result.source_scores["box"]["AP"] > 0.9 and result.score_change < 0
    assert f"The export loses {-result.score_change:.3f}" in capfd.readouterr().err
    assert result.path.stat().st_size < 0.6 * weights.stat().st_size


@pytest.mark.slow
def test_candidates_without_nms_match_the_source_after_nms(weights, source_model, tmp_path):
    exported_model, images = tercel.load(tercel.export(weights, out=tmp_path, nms=False)), make_images((96, 96), 3)
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load(exported_model.path).graph.node}
    outputs = exported_model.predictor.session.run(np.stack(images))
    boxes, scores, labels = (torch.from_numpy(outputs[output_name][2]) for output_name in ("boxes", "scores", "labels"))
    expected = source_model.predict(images[2], 0, multi_label=True)
    kept_indices = batched_nms(boxes, scores, labels, float(exported_model.predictor.session.metadata["nms_iou"]))[
        : len(expected)
    ]
    np.testing.assert_allclose(scores[kept_indices], expected.scores, atol=1e-3)
    assert_predictions_close(expected, exported_model.predict(images[2], 0, multi_label=True))


def test_export_errors_include_a_remedy(weights, exported_paths, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(exported_paths["onnx"].read_bytes()[:999])
    shutil.copy(exported_paths["openvino"], tmp_path / "no_weights.xml")
    onnx_model = onnx.load(exported_paths["onnx"])
    onnx_model.ClearField("metadata_props")
    onnx.save(onnx_model, tmp_path / "no_metadata.onnx")
    onnx.helper.set_model_props(onnx_model, {"tercel_format": "99", "spec": "{}"})
    onnx.save(onnx_model, tmp_path / "newer.onnx")
    mask_rcnn = tercel.create_model("maskrcnn-tiny", 1, weights="none")
    invalid_calls = {
        "Export it again": lambda: tercel.load(tmp_path / "truncated.onnx"),
        "Copy both files": lambda: tercel.load(tmp_path / "no_weights.xml"),
        "not written by": lambda: tercel.load(tmp_path / "no_metadata.onnx"),
        "Upgrade Tercel": lambda: tercel.load(tmp_path / "newer.onnx"),
        "There is no file": lambda: tercel.load(tmp_path / "absent.onnx"),
        "Omit --precision": lambda: tercel.load(exported_paths["onnx"], precision="fp16"),
        "--scales cannot": lambda: tercel.load(exported_paths["onnx"]).predict(make_images((9, 9), 1), scales=(1, 2)),
        "already exported": lambda: tercel.export(exported_paths["onnx"]),
        "Did you mean 'onnx'": lambda: tercel.export(weights, "onx"),
        "Change --out or --format": lambda: tercel.export(weights, "openvino", out=tmp_path / "a.onnx"),
        "with --data": lambda: tercel.export(weights, precision="int8"),
        "Omit --no-nms": lambda: tercel.export(mask_rcnn, nms=False),
    }
    for remedy, invalid_call in invalid_calls.items():
        with pytest.raises(TercelError, match=remedy):
            invalid_call()


@pytest.mark.parametrize(("format", "module_name"), [("onnx", "onnxscript"), ("openvino", "openvino")])
def test_missing_extra_error_includes_the_install_command(weights, format, module_name, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(TercelError, match=rf'pip install {module_name} .*pip install "\.\[{format}\]"'):
        tercel.export(weights, format)


def test_importing_the_runtimes_starts_no_telemetry():
    script = """
import os, sys
from tercel.inference import runtimes
runtimes.import_openvino(), runtimes.import_onnxruntime()
assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
