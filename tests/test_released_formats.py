"""Files saved by released versions still load. Never regenerate the fixtures: add a directory per format version.

`run` is a reduced-width maskrcnn-tiny, interrupted at step 157 of 160 on the synthetic images in `data`.
`expected.json` has that version's predictions for the JPEG image in the same directory.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tercel

pytestmark = pytest.mark.parametrize(
    "fixture_directory", sorted(Path(__file__).parent.glob("fixtures/format-*")), ids=lambda path: path.name
)


@pytest.mark.parametrize("name", ["run", "ppyoloe.safetensors", "deeplabv3plus.safetensors", "ppyoloe.onnx"])
def test_released_models_reproduce_recorded_predictions(fixture_directory, name):
    model = tercel.load(fixture_directory / name, precision="fp32", device="cpu")
    prediction = model.predict(next(fixture_directory.glob("*.jpg")), 0.01)
    expected = json.loads((fixture_directory / "expected.json").read_text())[name.replace(".onnx", ".safetensors")]
    if "pixels" in expected:
        assert np.bincount(prediction.label_map.ravel()).tolist() == pytest.approx(expected["pixels"], abs=10)
        return
    assert prediction.scores[0] == pytest.approx(expected["score"], abs=1e-3)
    assert prediction.labels[0] == expected["label"]
    assert prediction.boxes[0] == pytest.approx(expected["box"], abs=0.1)
    assert "area" not in expected or prediction.masks[0].sum() == pytest.approx(expected["area"], abs=10)


def test_a_released_run_resumes_and_writes_its_report(fixture_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fixture_directory, tmp_path / "copy"))
    initial_ap, steps = tercel.evaluate("run", "data")["box"]["AP"], []

    class StepRecorder(tercel.Callback):
        def on_step_end(self, status):
            steps.append(status.step)

    run = tercel.train(resume="run", callbacks=[StepRecorder()])
    assert steps == [158, 159, 160]
    assert run.scores["box"]["AP"] >= initial_ap - 0.1
    assert (run.path / "report.html").exists()
