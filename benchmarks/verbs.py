"""Time each command that reads data, at two dataset sizes: python benchmarks/verbs.py

Each cell is a new process with an empty cache, on synthetic 640×480 images with maskrcnn-tiny. Command times cover the
process; Python times cover the call, excluding imports.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tercel.data.synthetic import write_scenes

SIZES = 50, 500
COMMANDS = {
    "check": ("check data", "check('data')"),
    "convert": ("convert data OUT --to yolo", "convert('data', 'OUT', to='yolo')"),
    "train": (
        "train data --model maskrcnn-tiny --epochs 1 --out OUT",
        "train('data', model='maskrcnn-tiny', epochs=1, out='OUT')",
    ),
    "eval": ("eval train-cli data", "evaluate('train-cli', 'data')"),
    "predict": (
        "predict train-cli data/val --threshold 0.3 --out OUT",
        "predict('train-cli', 'data/val', threshold=0.3, out='OUT')",
    ),
    "score": ("score predict-cli/predictions.json data", "score('predict-cli/predictions.json', 'data')"),
    "report": ("report train-cli", "report('train-cli')"),
}
FIRST_STEP = """
import time, timm, torch
start = time.perf_counter()
import tercel
class FirstStepTimer(tercel.Callback):
    def on_step_start(self, status):
        raise SystemExit(print(time.perf_counter() - start))
tercel.train("data", model="maskrcnn-r18", callbacks=[FirstStepTimer()])
"""


def run_python(directory, *arguments, cache=None):
    """Return a Python process's output, seconds and peak megabytes."""
    start = time.perf_counter()
    environment = os.environ | {"TERCEL_CACHE": cache or tempfile.mkdtemp(dir=directory)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], cwd=directory, env=environment, text=True, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return output, time.perf_counter() - start, usage.ru_maxrss / 1000


def time_cli_and_api(directory, name):
    command, call = COMMANDS[name]
    _, seconds, megabytes = run_python(directory, "-m", "tercel", *command.replace("OUT", f"{name}-cli").split())
    imports = "" if name in ("check", "convert", "score") else ", timm"
    timed_code = f"start = time.perf_counter(); tercel.{call.replace('OUT', name)}; print(time.perf_counter() - start)"
    output = run_python(directory, "-c", f"import time, tercel{imports}; {timed_code}")[0]
    return f"{seconds:.1f} s, {megabytes:,.0f} MB", f"{float(output):.1f} s"


with tempfile.TemporaryDirectory() as work_directory:
    directories = [Path(work_directory, str(count)) for count in SIZES]
    for directory, count in zip(directories, SIZES, strict=True):
        write_scenes(directory / "data", {"train": count, "val": count}, size=(480, 640), suffix=".jpg")
    for name in COMMANDS:
        commands, calls = zip(*(time_cli_and_api(directory, name) for directory in directories), strict=True)
        print(f"| `{name}` | {' | '.join([*commands, *calls])} |", flush=True)
    print(f"--help: {min(run_python(work_directory, '-m', 'tercel', '--help')[1] for _ in range(5)):.2f} s")
    startup_seconds = [
        float(run_python(directories[0], "-c", FIRST_STEP, cache=work_directory + "/cache")[0]) for _ in range(2)
    ]
    print(f"From the imports of torch and timm to the first step of maskrcnn-r18, cached: {startup_seconds[1]:.2f} s")
