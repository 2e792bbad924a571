"""Measure each speed row against its baseline: python benchmarks/run.py DATA_ROOT [ROW...] --yolo PYTHON

DATA_ROOT holds coco_tiny, bccd, pennfudan and camvid. A ROW is a pattern for the start of a row's name, such as
"Train Mask"; all run by default. A row's workers alternate, and the results replace it in docs/benchmarks.md.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median

import accuracy
import inputs
import torch
from peer_accuracy import HAS_BF16
from rounds import HAS_GPU

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
NAMES = {
    "maskrcnn-r50": "Mask R-CNN",
    "fasterrcnn-r50": "Faster R-CNN",
    "deeplabv3-r101": "DeepLabV3",
    "ppyoloeplus-s": "PP-YOLOE+",
}
RCNN = (12, (800, 1333)) if HAS_GPU else (2, (512, 640))
SHAPES = {"maskrcnn-r50": RCNN, "fasterrcnn-r50": RCNN}
SHAPES |= {
    "deeplabv3-r101": (8, (480, 480)) if HAS_GPU else (2, (320, 320)),
    "ppyoloeplus-s": (32 if HAS_GPU else 8, (640, 640)),
}
HEADER = (
    "| Work | Tercel, images/s | Baseline | Baseline, images/s | Ratio | Start-up, s | Memory, GB |\n"
    + "|---" * 7
    + "|"
)


def generate_rows(modes):
    """Yield each row's name, its job, and the (library, mode) of each baseline."""
    tuned, plain = [("torchvision", mode) for mode in modes], [("torchvision", "plain")]
    for model, name in NAMES.items():
        batch, size = SHAPES[model]
        job = {"work": "train", "model": model, "batch": batch, "size": size}
        job |= (
            {"warmup_steps": 10, "untimed_steps": 20, "steps": 20}
            if HAS_GPU
            else {"warmup_steps": 2, "untimed_steps": 0, "steps": 2 if HAS_BF16 else 1}
        )
        if "rcnn" in model:
            baselines = tuned if HAS_BF16 else plain + tuned  # without bf16, channels last can be slower
            yield f"Train {name}, random weights", job, baselines
            yield f"Train {name}, trained weights", job | {"trained": True}, baselines
        else:
            yield f"Train {name}", job, plain + tuned if "deeplab" in model else [("yolo", "")]
        for augment in ("light", "strong") if "faster" not in model else ():
            warmup = {"warmup_steps": 60} if HAS_GPU else {}  # each shape is tuned and captured once
            yield f"Loop {name}, {augment}", job | warmup | {"augment": augment}, [("tercel", "step")]
    for model, name in NAMES.items():
        for batch in (1, 16):
            job = {"work": "predict", "model": model, "batch": batch, "size": SHAPES[model][1], "untimed_steps": 0}
            image_count = 16 if "yolo" in model else 4
            job |= (
                {"warmup_steps": 48 // batch, "steps": 64 // batch}
                if HAS_GPU
                else dict.fromkeys(("warmup_steps", "steps"), -(-image_count // batch))
            )
            job |= {"trained": "rcnn" in model, "threshold": 0.05 if "rcnn" in model else 0.25}
            yield f"Predict {name}, batch {batch}", job, [("yolo", "")] if "yolo" in model else plain
    job = {
        "work": "validate",
        "model": "maskrcnn-r50",
        "batch": 160 if HAS_GPU else 8,
        "size": RCNN[1],
        "trained": True,
    }
    yield "Validate Mask R-CNN", job | {"warmup_steps": 1 + HAS_GPU, "untimed_steps": 0, "steps": 1}, plain


def add_job_inputs(job, options):
    root, work_directory, model = options.root, options.work_directory, job["model"]
    weights = (
        inputs.prepare_trained_weights(root, work_directory, model, not options.offline) if job.get("trained") else None
    )
    if job["work"] == "train":
        count = job["batch"] * (job["warmup_steps"] + options.rounds * (job["untimed_steps"] + job["steps"]) + 1)
        conversion_format = {"deeplabv3-r101": "masks", "ppyoloeplus-s": "yolo"}.get(model)
        data, coco = (
            inputs.prepare_dataset(root, work_directory, count, job["size"], target_format)
            for target_format in (conversion_format, None)
        )
    else:  # torchvision's DeepLab can batch only images of one size
        data = coco = inputs.prepare_dataset(
            root,
            work_directory,
            max(job["batch"], 16) if job["work"] == "predict" else job["batch"],
            job["size"] if "deeplab" in model else None,
        )
    paths = {"data": data, "coco": coco, "work_directory": work_directory, "weights": weights}
    settings = {"classes": 21 if "deeplab" in model else 80, "rounds": options.rounds}
    return job | settings | {key: path and str(path) for key, path in paths.items()}


class Worker:
    def __init__(self, library, mode, job, options):
        self.name = {"yolo": "YOLO11s", "tercel": "step only"}.get(library, f"{library}, {mode}")
        job = job | ({"work": mode} if mode == "step" else {"mode": mode})
        command = [
            options.yolo if library == "yolo" else sys.executable,
            BENCHMARK_DIRECTORY / f"side_{library}.py",
            json.dumps(job),
        ]
        self._log = options.work_directory / f"{library}-{mode}.log"
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, text=True, bufsize=1, cwd=options.work_directory, **pipes)
        self.startup, self.rates, self.memory = 0, [], 0

    def read_result(self):
        for line in self._process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        raise ChildProcessError(self._log.read_text()[-2000:])

    def run_round(self):
        print(file=self._process.stdin)
        result = self.read_result()
        if "startup" in result:
            self.startup = result["startup"]
        else:
            self.rates, self.memory = [*self.rates, result["rate"]], result["memory"]

    def close(self):
        self._process.communicate()

    def __str__(self):
        return f"{median(self.rates):.3g} ({min(self.rates):.3g}–{max(self.rates):.3g})"


def measure_row(name, job, baselines, options):
    job = add_job_inputs(job, options)
    tercel_worker, *baseline_workers = workers = [
        Worker(*worker, job, options) for worker in [("tercel", ""), *baselines]
    ]
    try:
        for worker in workers:
            worker.read_result()  # wait for its imports to finish
        for worker in workers * (1 + options.rounds):
            worker.run_round()
    finally:
        for worker in workers:
            worker.close()
    for baseline in baseline_workers:
        ratio = median(tercel_worker.rates) / median(baseline.rates)
        memory = f"{tercel_worker.memory:.2f} : {baseline.memory:.2f}" if name.startswith("Train") else ""
        yield [
            name,
            tercel_worker,
            baseline.name,
            baseline,
            f"**{ratio:.2f}**",
            f"{tercel_worker.startup:.0f} : {baseline.startup:.0f}",
            memory,
        ]


def describe_machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    hardware = f"{torch.cuda.get_device_name()}, " if HAS_GPU else ""
    versions = ", ".join(f"{name} {version(name).partition('+')[0]}" for name in ("torch", "torchvision", "timm"))
    return f"{hardware}{os.cpu_count()} cores of {cpu}; Python {platform.python_version()}, {versions}."


def update_table(document, table, header, lines):
    """Replace the rows with these names in the table between two markers, or append the table if it is missing."""
    start, end = f"<!-- {table} -->\n", f"<!-- /{table} -->\n"
    before, _, rest = document.read_text().partition(start)
    old, _, after = rest.partition(end)
    before += "" if rest else "\n"
    by_name = {}
    for line in [line for line in old.splitlines() if line.startswith("| ")][1:]:
        by_name.setdefault(line.split(" | ")[0][2:], []).append(line)
    by_name[lines[0][0]] = [f"| {' | '.join(map(str, line))} |" for line in lines]
    print(*by_name[lines[0][0]], sep="\n", flush=True)
    body = "\n".join(line for row_lines in by_name.values() for line in row_lines)
    document.write_text(f"{before}{start}{describe_machine()}\n\n{header}\n{body}\n\n{end}{after}")


def main(options):
    os.environ.update(AVX2 if options.avx2 else {})
    table, failed = "gpu" if HAS_GPU else "cpu" if HAS_BF16 and not options.avx2 else "avx2", []

    def is_selected(name):
        return not options.rows or any(re.match(pattern, name, re.IGNORECASE) for pattern in options.rows)

    for name, job, baselines in generate_rows(options.modes):
        try:
            if is_selected(name):
                update_table(options.document, table, HEADER, list(measure_row(name, job, baselines, options)))
        except ChildProcessError as error:
            failed.append(name)
            print(f"{name} failed:\n{error}", flush=True)
    for name in accuracy.SETS:
        if is_selected(f"Score {name}"):
            update_table(options.document, f"{table} scores", accuracy.HEADER, [accuracy.measure_row(name, options)])
    sys.exit(f"Failed: {failed}" if failed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=lambda text: Path(text).resolve())
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--yolo", default=sys.executable, help="a Python that has Ultralytics")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3, help="Tercel's runs in each Score row")
    parser.add_argument("--modes", nargs="+", default=["tuned", "compiled"], help="torchvision's, in training")
    parser.add_argument("--avx2", action="store_true", help="cap the instruction set, as on a CPU without bf16")
    parser.add_argument("--offline", action="store_true", help="make the trained weights without ImageNet's")
    parser.add_argument(
        "--peer-steps", type=int, help="in Score rows, extrapolate the baseline's time from this many steps"
    )
    parser.add_argument("--work-directory", type=Path, help="a directory that caches the inputs between runs")
    parser.add_argument("--document", type=Path, default=BENCHMARK_DIRECTORY.parent / "docs/benchmarks.md")
    with tempfile.TemporaryDirectory() as temporary:
        arguments = parser.parse_args()
        arguments.work_directory = (arguments.work_directory or Path(temporary)).resolve()
        arguments.work_directory.mkdir(exist_ok=True)
        main(arguments)
