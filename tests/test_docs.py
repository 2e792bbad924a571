"""Run the commands and examples of the README and the manual, with tiny presets and one epoch."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import tercel
from tercel import errors
from tercel.api import demo
from tercel.cli.main import run
from tercel.config import TrainConfig, build_config
from tercel.models import factory, registry
from tercel.training import defaults
from tercel.utils.file_io import read_yaml

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```(sh|python|yaml)\n(?!--8<--)(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_BLOCK = re.compile(r'^```\w+ title="(.+?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if CODE_BLOCK.search(page.read_text("utf-8"))
]
SKIPPED_COMMANDS = {
    "needs a GPU": r"--device 0",
    "needs a download": r"predict maskrcnn-r50|^pip install",
    "runs this test suite": r"bootstrap\.py",
    "is too slow": r"benchmarks/",
    "is covered by the distributed training tests": r"^torchrun",
}
PREREQUISITE_RUNS = {"export.md": ["runs/first"], "report.md": ["runs/second"]}


@pytest.fixture
def docs_workspace(scenes, trained_run, tmp_path, monkeypatch):
    """Change to a directory with every file that `PAGES` reference, and return the globals for their snippets."""
    for name in ("DATA", "data", "my_data"):
        shutil.copytree(scenes, tmp_path / name)
    for name in ("MODEL", "RUN"):
        shutil.copytree(trained_run.path, tmp_path / name)
    for name in ("images", "more_images", "new_images", "day1"):
        shutil.copytree(scenes / "val", tmp_path / name)
    for name in ("recipes", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(trained_run.path / "best.safetensors", tmp_path / "model_25.pth")
    image = cv2.imread(str(scenes / "val/0001.png"))
    cv2.imwrite(str(tmp_path / "image.jpg"), image)
    cv2.imwrite(str(tmp_path / "survey.tif"), np.tile(image, (5, 5, 1)))
    for name in ("clip.mp4", "traffic.mp4"):
        video_writer = cv2.VideoWriter(str(tmp_path / name), cv2.VideoWriter.fourcc(*"mp4v"), 5, image.shape[1::-1])
        video_writer.write(image), video_writer.write(image), video_writer.release()
    (tmp_path / "predictions.json").write_text('[{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 1}]')
    monkeypatch.chdir(tmp_path)
    for family in registry.FAMILIES.values():
        for name in family.presets:
            tiny_name = name.split("-")[0].replace("ppyoloeplus", "ppyoloe") + "-tiny"
            monkeypatch.setitem(family.presets, name, family.presets[tiny_name])
        for name in list(family.pretrained_weights):
            monkeypatch.delitem(family.pretrained_weights, name)
    resolve_config, build_network = defaults.resolve_config, factory._build_network
    monkeypatch.setattr(factory, "_build_network", lambda spec, pretrained: build_network(spec, False))
    monkeypatch.setattr(
        defaults, "resolve_config", lambda config, *args: resolve_config(replace(config, epochs=1), *args)
    )
    monkeypatch.setattr(demo, "SPLIT_SIZES", {"train": 8, "val": 2})
    return {"tercel": tercel, "device": "cpu", "pixels": image}


def run_script(path, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [path, *arguments])
        return runpy.run_path(path, run_name="__main__")


def edit_drafts(directory):
    """Append a polygon to each LabelMe file in `directory`, to simulate a manual correction."""
    for path in Path(directory).glob("*.json"):
        draft = json.loads(path.read_text("utf-8"))
        draft["shapes"].append({"label": "disc", "shape_type": "polygon", "points": [[5, 5], [40, 5], [40, 40]]})
        path.write_text(json.dumps(draft), "utf-8")


def run_command(command_line):
    program, *arguments = shlex.split(command_line, comments=True)
    if program == "tercel":
        assert run(arguments) == 0, command_line
    else:
        {"python": run_script, "labelme": edit_drafts}[program](*arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_snippet_runs(page, docs_workspace):
    for run_path in PREREQUISITE_RUNS.get(page.name, ()):
        shutil.copytree("RUN", run_path)
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, docs_workspace)
        elif language == "yaml":
            Path("settings.yaml").write_text(code)
            run_command("tercel train DATA --config settings.yaml")
        else:
            for line in code.splitlines():
                if not any(re.search(pattern, line) for pattern in SKIPPED_COMMANDS.values()):
                    run_command(line)


def test_examples_and_notebook_run(docs_workspace):
    assert len(run_script("examples/own_loop.py")["model"].classes) == 1
    assert (run_script("examples/fine_tune.py", "DATA", "image.jpg", "MODEL")["run"].path / "drawn.jpg").exists()
    for cell in json.loads((ROOT / "examples/first_model.ipynb").read_text())["cells"]:
        exec("".join(cell["source"]) if cell["cell_type"] == "code" else "", docs_workspace)
    assert docs_workspace["prediction"]._repr_jpeg_()


def write_documented_file(directory, file_name):
    (directory / file_name).write_text(dict(FILE_BLOCK.findall((ROOT / "docs/data.md").read_text("utf-8")))[file_name])


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


@pytest.mark.parametrize("class_file", ["classes.txt", "class_dict.csv", "labelmap.txt", "label_colors.txt"])
def test_documented_class_files_and_split_list_are_read(class_file, tmp_path):
    rng, label_map = np.random.default_rng(0), np.tile(np.arange(48) // 16, (48, 1))
    colors = np.array([[0, 0, 0], [128, 64, 128], [0, 0, 142]])
    for index in range(1, 5):
        write_image(tmp_path / f"images/{index:04}.png", rng.integers(0, 256, (48, 48, 3)))
        write_image(tmp_path / f"masks/{index:04}.png", label_map if class_file == "classes.txt" else colors[label_map])
    write_documented_file(tmp_path, class_file)
    write_documented_file(tmp_path, "val.txt")
    dataset = tercel.Dataset.open(tmp_path)
    assert list(dataset.classes) == ["background", "road", "car"]
    assert [record.name for record in dataset["val"].records] == ["images/0003.png", "images/0004.png"]
    np.testing.assert_array_equal(dataset["train"][0].label_map, label_map)


def test_documented_data_yaml_is_read(tmp_path):
    rng = np.random.default_rng(0)
    for label, split in enumerate(["train", "val"]):
        write_image(tmp_path / f"images/{split}/{label}.png", rng.integers(0, 256, (48, 48, 3)))
        (tmp_path / "labels" / split).mkdir(parents=True)
        (tmp_path / f"labels/{split}/{label}.txt").write_text(f"{label} 0.5 0.5 0.4 0.4\n")
    write_documented_file(tmp_path, "data.yaml")
    dataset = tercel.Dataset.open(tmp_path / "data.yaml")
    assert [dataset.classes[dataset[split][0].labels[0]] for split in ("train", "val")] == ["road", "car"]


def test_settings_page_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/generate_settings.py"))
    assert generator["PAGE_PATH"].read_text("utf-8") == generator["render_page"](), "Run docs/generate_settings.py."


def test_api_reference_lists_every_public_name_and_error_type():
    documented_names = re.findall(
        r"^::: tercel\.(\S+)", (ROOT / "docs/reference/api.md").read_text("utf-8"), re.MULTILINE
    )
    error_types = {f"errors.{error_type.__name__}" for error_type in errors.TercelError.__subclasses__()}
    assert set(documented_names) == {*tercel.__all__, *error_types}


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*")), ids=lambda path: path.name)
def test_recipes_have_valid_settings(recipe):
    assert build_config(TrainConfig, read_yaml(recipe)).model in registry.list_presets()


def test_flags_in_migration_tables_exist():
    def find_flags(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))

    help_text = "".join(
        subprocess.check_output([sys.executable, "-m", "tercel", command, "--help"], text=True, errors="replace")
        for command in ("train", "predict")
    )
    rows = [line for line in (ROOT / "docs/migrating.md").read_text("utf-8").splitlines() if line.startswith("|")]
    assert find_flags(" ".join(row.split("|")[-2] for row in rows)) - find_flags(help_text) <= {"--architecture"}
