"""Multi-process launch: torchrun starts one interpreter per device, and each runs this module.

The function is sent by cloudpickle, so the caller's script or notebook is not re-imported and needs no main guard.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from tercel.distributed.context import RankLostError, is_under_torchrun
from tercel.errors import ConfigError, ResourceError, TercelError
from tercel.runtime.device import check_devices
from tercel.training.signal_handler import SignalHandler, raise_for_signal
from tercel.utils.console import configure_logging, log
from tercel.utils.file_io import write_atomically

T = TypeVar("T")

_SHUTDOWN_TIMEOUT_SECONDS = 600
"""The time that ranks have to save after torchrun receives a signal, such as from Slurm. torchrun's default is 30."""


def get_launch_world_size(device: str) -> int:
    """Return the number of ranks to launch for `device`, or 0 if this process runs the computation itself."""
    if is_under_torchrun() or "," not in device:
        return 0
    check_devices(device)
    return len(device.split(","))


def launch(function: Callable[[], T], world_size: int) -> T:
    """Run `function` on `world_size` ranks. Return rank 0's result, or raise the first error of any rank."""
    signal_handler = SignalHandler()
    with tempfile.TemporaryDirectory(prefix="tercel-") as temporary_directory:
        directory = Path(temporary_directory)
        try:
            payload = pickle.dumps((sys.path, sys.argv, log.level, cloudpickle.dumps(function)))
        except (pickle.PicklingError, TypeError) as error:
            problem = f"`data` and `callbacks` must be picklable to be sent to each device's process: {error}."
            remedy = "Open files and connections in a callback's on_run_start, or start your script with torchrun."
            raise ConfigError(f"{problem} {remedy}", parameter="callbacks") from None
        (directory / "function").write_bytes(payload)
        with signal_handler.install():
            _run_torchrun(directory, world_size, signal_handler)
        error_paths = sorted(directory.glob("failure*"), key=lambda path: path.stat().st_mtime_ns)
        if not error_paths and (directory / "result").exists():
            return pickle.loads((directory / "result").read_bytes())
        errors = [pickle.loads(path.read_bytes()) for path in error_paths]
        if signal_handler.signal_number:
            raise_for_signal(signal_handler.signal_number)
        # After a rank is killed, torchrun sends SIGTERM to the others. Their SystemExit is not the cause.
        if errors and (len(errors) == world_size or not isinstance(errors[0], SystemExit)):
            raise errors[0]
        last_log_lines = (directory / "log").read_text(errors="replace").strip("=\n").splitlines()[-5:]
    raise ResourceError("\n".join(["A rank terminated; RAM may be exhausted. torchrun's log:", *last_log_lines]))


def _run_torchrun(directory: Path, world_size: int, signal_handler: SignalHandler) -> None:
    """Run the function pickled in `directory` on `world_size` ranks with torchrun.

    The ranks save and exit when their stdin closes, so they never outlive this process.
    """
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    # The agent's own TCP store needs libuv, which torch's Windows builds lack. So it keeps its state in a file.
    command += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={directory / 'store'}"]
    command += [f"--nproc-per-node={world_size}", "-m", __name__, str(directory)]
    thread_count = max((os.cpu_count() or 1) // world_size, 1)
    defaults = {"OMP_NUM_THREADS": str(thread_count), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SHUTDOWN_TIMEOUT_SECONDS)}
    environment = defaults | os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    # A new process group shields torchrun from Ctrl-C, on which it would terminate the ranks before they save.
    process_options: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        process_options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    process_options |= {"stdin": subprocess.PIPE, "stdout": 2, "env": environment}
    log_path = directory / "log"
    with log_path.open("wb") as log_file, subprocess.Popen(command, stderr=log_file, **process_options) as torchrun:
        assert torchrun.stdin
        try:
            while torchrun.poll() is None:
                if signal_handler.signal_number:
                    torchrun.stdin.close()
                time.sleep(0.05)
        except KeyboardInterrupt:
            torchrun.terminate()
            raise


def _run_rank(directory: Path) -> int:
    """Run the function pickled in `directory` as one rank, and return its exit status."""
    os.dup2(1, 2)  # Redirect stderr to fd 1, the parent's stderr, bypassing the torchrun log file.
    sys.path[:], sys.argv[:], log_level, payload = pickle.loads((directory / "function").read_bytes())
    log.setLevel(log_level)
    configure_logging()
    # On Windows, loading some libraries hangs while a thread reads standard input. Move the pipe to another fd.
    pipe_fd = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_terminate_on_eof, args=[pipe_fd], daemon=True).start()
    rank = os.environ["RANK"]
    try:
        file_name, result = "result" if rank == "0" else "unused", pickle.loads(payload)()
    except RankLostError:
        return 1
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        file_name, result = f"failure{rank}", error
        if not isinstance(error, TercelError | KeyboardInterrupt | SystemExit):
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
    with write_atomically(directory / file_name) as temporary_path:
        temporary_path.write_bytes(cloudpickle.dumps(result))
    # torchrun kills all ranks 30 s after a nonzero exit, whatever its shutdown timeout, and rank 0 may still be saving.
    is_stopped_worker = rank != "0" and isinstance(result, KeyboardInterrupt | SystemExit)
    return int(file_name.startswith("failure") and not is_stopped_worker)


def _terminate_on_eof(pipe_fd: int) -> None:
    os.read(pipe_fd, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(_run_rank(Path(sys.argv[1])))
