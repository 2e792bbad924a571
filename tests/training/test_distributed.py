"""Multi-process training and validation, on the CPU with gloo."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
from support import runs
from support.runs import TINY_SETTINGS, read_records, start_python, wait_until
from torch.testing import assert_close

import tercel
from tercel import TercelError
from tercel.api.launch import launch
from tercel.distributed.context import DistributedContext
from tercel.inference.evaluation import EvaluationLoop

FLAGS = ["--model", "fasterrcnn-tiny", "--image-size", "64"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals, and a working torchrun")


@pytest.fixture(scope="module")
def two_rank_results(trained_run, scenes):
    return launch(partial(runs.collect_two_rank_results, trained_run.path, scenes), 2)


@pytest.mark.parametrize("case_name", runs.GRADIENT_CASES)
def test_two_ranks_match_single_process_gradients_and_statistics(two_rank_results, case_name):
    expected = runs.compute_step_delta(case_name, DistributedContext())
    assert (two_rank_results["changes"][case_name] - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("count", [1, 5])
def test_sharded_validation_counts_each_image_once(two_rank_results, trained_run, scenes, count):
    expected = (
        EvaluationLoop(tercel.Dataset.open(scenes)["val"][:count]).run(tercel.load(trained_run).predictor).evaluate()
    )
    for output_type in ("box", "mask"):  # The thread count affects floating-point rounding.
        assert two_rank_results["scores"][count][output_type]["AP50"] == pytest.approx(
            expected[output_type]["AP50"], abs=0.05
        )
    assert two_rank_results["images"][count] == list(range(count))


def test_out_of_memory_on_one_rank_skips_the_step_and_splits_batches_on_all_ranks(two_rank_results):
    rank_0_result, rank_1_result = two_rank_results["out_of_memory"]
    assert rank_0_result[:3] == rank_1_result[:3] == (2, 1, 1)
    assert_close(rank_0_result[3], rank_1_result[3], atol=0, rtol=0)


@pytest.mark.parametrize(("device", "message"), [("0,1,99", "There is no GPU"), ("cpu,gpu", "Unknown device 'gpu'")])
def test_missing_devices_are_rejected_before_any_rank_starts(scenes, tmp_path, device, message):
    with pytest.raises(TercelError, match=message):
        tercel.train(scenes, device=device, out=tmp_path, **TINY_SETTINGS)


def test_notebook_function_runs_in_spawned_interpreters(monkeypatch):
    """A forked process would inherit `sys.mark`, like CUDA state. stdin must remain unused, as Windows requires."""
    monkeypatch.setattr(sys, "mark", True, raising=False)
    namespace = {"__name__": "__main__", "os": os, "sys": sys}
    exec(
        "def get_state(): return os.environ['RANK'], os.environ['WORLD_SIZE'], hasattr(sys, 'mark'), os.read(0, 1)",
        namespace,
    )
    assert launch(namespace["get_state"], 2) == ("0", "2", False, b"")


@pytest.mark.slow
def test_hung_rank_is_killed_after_another_rank_exits(tmp_path):
    def hang_or_exit():
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            (tmp_path / "hangs").touch()
            time.sleep(3600)
        while not (tmp_path / "hangs").exists():
            time.sleep(0.01)
        os._exit(7)

    with pytest.raises(TercelError, match="A rank terminated"):
        launch(hang_or_exit, 2)


def test_unpicklable_callback_is_reported(scenes, tmp_path):
    with pytest.raises(TercelError, match="on_run_start"):
        tercel.train(
            scenes,
            device="cpu,cpu",
            callbacks=[runs.StepCallback(1, threading.Lock().acquire)],
            out=tmp_path,
            **TINY_SETTINGS,
        )


@pytest.mark.slow
def test_error_on_all_ranks_prints_one_short_message(scenes, tmp_path):
    command = "-m", "tercel", "train", scenes, "--model", "deeplabv3-tiny", "--device", "cpu,cpu", "--out", tmp_path
    with start_python(*command, stderr=subprocess.PIPE) as process:
        message = process.stderr.read()
    assert process.returncode == 1 and message.count("Error") == 1 and len(message.splitlines()) < 4


@requires_posix
@pytest.mark.slow
def test_two_torchrun_agents_train_and_score_as_two_nodes(scenes, tmp_path):
    def run_on_two_nodes(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        agents = [
            start_python(*torchrun, f"--node-rank={node}", "-m", "tercel", *arguments, "--json", stdout=subprocess.PIPE)
            for node in (0, 1)
        ]
        first_stdout, second_stdout = (agent.communicate(timeout=300)[0] for agent in agents)
        assert [agent.returncode for agent in agents] == [0, 0] and not second_stdout
        return json.loads(first_stdout)

    train_result = run_on_two_nodes("train", scenes, *FLAGS, "--epochs", "6", "--out", tmp_path / "run")
    assert (
        "on 2 cpu ranks" in (tmp_path / "run/train.log").read_text()
        and read_records(tmp_path / "run")[-1]["step"] == 12
    )
    assert run_on_two_nodes("eval", tmp_path / "run", scenes)["box"] == train_result["box"]


@requires_posix
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "signal_name"), [("rank", "SIGKILL"), ("caller", "SIGKILL"), ("caller", "SIGINT"), ("caller", "SIGTERM")]
)
def test_terminating_one_process_stops_all_and_the_run_resumes(scenes, tmp_path, target, signal_name):
    flags = "--epochs", "9999", "--log-interval", "1", "--device", "cpu,cpu", "--out", tmp_path
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # Background jobs inherit SIG_IGN.
    with (
        start_python("-m", "tercel", "train", scenes, *FLAGS, *flags, preexec_fn=restore_sigint) as caller,
        ExitStack() as stack,
    ):
        stack.callback(caller.kill)
        wait_until((tmp_path / "last.safetensors").exists)
        processes = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
        assert len(processes) == 4
        processes[-1 if target == "rank" else 0].send_signal(getattr(signal, signal_name))
        wait_until(lambda: not any(map(is_alive, processes)), 30)
    assert caller.returncode == {"SIGINT": 130, "SIGTERM": 143}.get(signal_name, 1 if target == "rank" else -9)
    step = read_records(tmp_path)[-1]["step"]
    with pytest.raises(KeyboardInterrupt):
        tercel.train(resume=tmp_path, device="cpu", callbacks=[runs.StepCallback(step + 2)])
    assert [record["step"] for record in read_records(tmp_path) if "loss" in record] == list(range(1, step + 3))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
