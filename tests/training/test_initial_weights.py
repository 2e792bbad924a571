"""Fine-tuning validates its initial weights at step 0, which remain the best checkpoint until the score improves."""

import shutil
from pathlib import Path

import pytest
from support.runs import StepCallback, read_records, read_weights
from torch.testing import assert_close

import tercel

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
PARENT_RUN, DATA = FIXTURES / "run", FIXTURES / "data"
HIGH_LR_SETTINGS = {
    "weights": str(PARENT_RUN),
    "lr": 0.3,
    "epochs": 2,
    "batch_size": 4,
    "val_interval": 1,
    "precision": "fp32",
}


def get_validation_steps(run):
    return [record["step"] for record in read_records(run) if "box" in record]


@pytest.fixture(scope="module")
def degraded_run(tmp_path_factory):
    return tercel.train(DATA, out=tmp_path_factory.mktemp("degraded"), **HIGH_LR_SETTINGS)


def test_initial_weights_remain_the_best_checkpoint_if_training_degrades_the_score(degraded_run):
    assert get_validation_steps(degraded_run) == [0, 2, 4]
    assert_close(read_weights(degraded_run, "best"), read_weights(PARENT_RUN, "best"), atol=0, rtol=0)
    assert degraded_run.scores == tercel.evaluate(PARENT_RUN, DATA, precision="fp32")
    assert degraded_run.scores["box"]["AP"] > read_records(degraded_run)[-1]["box"]["AP"]
    assert tercel.report(degraded_run).scores == degraded_run.scores
    assert "The best weights are the initial weights." in (degraded_run.path / "report.html").read_text()
    assert "(best)" not in (degraded_run.path / "train.log").read_text()


def test_resume_keeps_the_initial_validation(degraded_run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tercel.train(DATA, out=tmp_path, callbacks=[StepCallback(1)], **HIGH_LR_SETTINGS)
    resumed_run = tercel.train(resume=tmp_path)
    assert get_validation_steps(resumed_run) == [0, 2, 4]
    assert resumed_run.scores == degraded_run.scores
    assert (tmp_path / "best.safetensors").stat().st_size == (degraded_run.path / "best.safetensors").stat().st_size
    assert_close(read_weights(resumed_run, "best"), read_weights(PARENT_RUN, "best"), atol=0, rtol=0)


def test_initial_validation_affects_neither_callbacks_nor_early_stopping(tmp_path):
    callback_steps = []

    class StepRecorder(tercel.Callback):
        def on_validation_end(self, status):
            callback_steps.append(status.step)

    tercel.train(DATA, out=tmp_path, patience=1, callbacks=[StepRecorder()], **HIGH_LR_SETTINGS)
    assert callback_steps == [2, 4]


def test_dense_initial_weights_are_not_the_best_checkpoint_of_a_pruned_run(tmp_path):
    run = tercel.train(DATA, out=tmp_path, prune=0.5, **HIGH_LR_SETTINGS | {"epochs": 1})
    assert_close(read_weights(run, "best"), read_weights(run, "last"), atol=0, rtol=0)


def test_initial_weights_that_lack_a_class_are_not_validated(tmp_path):
    data = shutil.copytree(DATA, tmp_path / "data")
    class_name = tercel.load(PARENT_RUN).classes[0]
    for path in data.glob("*.json"):
        path.write_text(path.read_text().replace(f'"{class_name}"', '"new class"'))
    assert get_validation_steps(tercel.train(data, out=tmp_path / "run", **HIGH_LR_SETTINGS | {"epochs": 1})) == [2]


@pytest.mark.slow
def test_two_ranks_keep_the_initial_weights_and_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tercel.train(DATA, out=tmp_path, device="cpu,cpu", callbacks=[StepCallback(1)], **HIGH_LR_SETTINGS)
    run = tercel.train(resume=tmp_path)
    assert get_validation_steps(run) == [0, 2, 4]
    assert run.scores["box"] == read_records(run)[0]["box"]
    assert_close(read_weights(run, "best"), read_weights(PARENT_RUN, "best"), atol=0, rtol=0)
