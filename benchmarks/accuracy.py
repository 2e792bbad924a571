"""run.py's Score rows: the scores and training time of `tercel train`, against those of peer_accuracy.py."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

# The baseline's epochs, and Tercel's flags.
SETS = {
    "bccd": (6, "--model fasterrcnn-r18 --image-size 480 --epochs 5"),
    "pennfudan": (10, "--model maskrcnn-r18 --image-size 480 --epochs 6"),
    "camvid": (20, "--model deeplabv3-r18 --ignore 11 --epochs 9"),
}
HEADER = (
    "| Set | `tercel train SET …` | Tercel's scores | Tercel's time, s | Baseline's score | Baseline's time, s "
    "| Ratio |\n"
    "|---|---|---|---|---|---|---|"
)


def measure_row(name, options):
    epochs, flags = SETS[name]
    steps = ["--steps", str(options.peer_steps)] if options.peer_steps else []
    baseline_command = [
        sys.executable,
        Path(__file__).with_name("peer_accuracy.py"),
        options.root,
        name,
        str(epochs),
        *steps,
    ]
    output = subprocess.check_output(baseline_command, text=True)
    baseline_seconds = sum(map(float, re.findall(r"([\d.]+) s(?::| for)", output)))
    baseline_score = " / ".join(re.findall(r"(?:AP|mIoU) ([\d.]+)", output.splitlines()[-1])) or "see below"
    scores, seconds = zip(
        *(time_training(options.root / name, f"{flags} --seed {seed}") for seed in range(options.seeds)), strict=True
    )
    times = f"{median(seconds):.0f} ({min(seconds):.0f}–{max(seconds):.0f})"
    ratio = f"**{baseline_seconds / median(seconds):.1f}**"
    return [name, f"`{flags}`", "; ".join(scores), times, baseline_score, f"{baseline_seconds:.0f}", ratio]


def time_training(data, flags):
    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        command = [sys.executable, "-m", "tercel", "train", data, *flags.split(), "--out", output_directory, "--json"]
        scores = json.loads(subprocess.check_output(command))
        seconds = time.perf_counter() - start
    keys = ("box", "AP"), ("mask", "AP"), ("semantic", "mIoU")
    return " / ".join(f"{scores[output_type][key]:.3f}" for output_type, key in keys if output_type in scores), seconds
