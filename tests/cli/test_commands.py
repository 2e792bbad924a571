import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from PIL import Image
from support.files import hash_directory, make_voc_xml, write_file, write_image, write_noise_image

from tercel.cli.common import print_scores
from tercel.cli.main import SUBCOMMANDS, run


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run a command in a temporary directory, and return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = run([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return status, json.loads(stdout) if "--json" in arguments and stdout else stdout, stderr

    return run_command


def test_no_subcommand_modifies_the_data(run_cli, scenes):
    initial_hashes = hash_directory(scenes)
    status, check_result, _ = run_cli("check", scenes, "--json")
    assert (status, check_result["format"], check_result["splits"]["val"]["images"]) == (0, "coco", 6)
    status, train_result, log = run_cli(
        "train", scenes, "--model", "maskrcnn-tiny", "--epochs", 1, "--lr", "1e-3", "--json"
    )
    assert status == 0 and train_result["path"].endswith("maskrcnn-tiny") and "Epoch 1/1" in log
    keys = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl", "per_class"]
    assert list(train_result["box"]) == list(train_result["mask"]) == keys and train_result["box"]["APl"] is None
    assert run_cli("eval", train_result["path"], scenes, "--json")[1]["mask"] == train_result["mask"]
    assert "mask AP" in run_cli("eval", train_result["path"], scenes, "--split", "train")[1]
    summary = run_cli("predict", train_result["path"], scenes / "val", "--threshold", 0.05, "--multi-label", "--json")[
        1
    ]
    scores = run_cli("score", f"{summary['path']}/predictions.json", scenes, "--json")[1]
    assert scores["box"]["AP"] == pytest.approx(train_result["box"]["AP"], abs=1e-3)
    assert run_cli("convert", scenes, "boxes", "--to", "voc", "--json")[1]["images"] == 22
    assert run_cli("eval", train_result["path"], "boxes", "--json")[1].keys() == {"box", "voc"}
    assert hash_directory(scenes) == initial_hashes


def test_predict_reports_an_unreadable_file_and_exits_1(run_cli, trained_run, scenes, tmp_path):
    write_file(tmp_path / "bad.jpg", "text")
    flags = "--format", "csv,yolo", "labelme", "--slice-size", "128x96", "--overlap", 0.1, "--flip", "--out", "out"
    status, result, log = run_cli("predict", trained_run.path, "bad.jpg", scenes / "val/000[12].png", *flags, "--json")
    assert (status, result["images"]) == (1, 2) and "bad.jpg" in log
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {"predictions.csv", "yolo", "labelme"}


def test_semantic_model_writes_palette_masks_with_the_dataset_values(run_cli, tmp_path):
    for stem, class_values in {"train/a": [11, 3, 7], "train/b": [7, 11, 3], "val/c": [3, 7, 11]}.items():
        mask = np.array([class_values], np.uint8).repeat(50, 0).repeat(30, 1)
        write_image(tmp_path / f"set/{stem}.png", np.dstack([mask * 20, 250 - mask * 20, mask]))
        write_image(tmp_path / f"set/{stem}_mask.png", mask)
    _, train_result, log = run_cli(
        "train", "set", "--model", "deeplabv3-tiny", "--ignore", 11, "--epochs", 40, "--val-interval", 40, "--json"
    )
    assert "3 33.3%, 7 33.3%, 11 (void) 33.3%" in log and train_result["semantic"]["mIoU"] > 0.8
    assert run_cli("eval", train_result["path"], "set", "--json")[1]["semantic"] == train_result["semantic"]
    assert (
        run_cli("eval", train_result["path"], "set", "--scales", 0.1, 0.2, "--flip", "--json")[1]["semantic"]
        != train_result["semantic"]
    )
    assert run_cli("predict", train_result["path"], "set/val/c.png", "--out", "out")[0] == 0
    written_mask = Image.open(tmp_path / "out/masks/class_masks/c.png")
    assert (
        written_mask.mode == "P"
        and (np.array(written_mask) == mask)[:, :60].mean() > 0.9
        and (tmp_path / "out/c.jpg").is_file()
    )


@pytest.mark.parametrize(
    ("format_name", "flags", "family"),
    [("voc", [], "fasterrcnn"), ("coco", [], "maskrcnn"), ("masks", ["--task", "semantic"], "deeplabv3")],
)
def test_default_model_family_depends_on_the_annotation_type(run_cli, scenes, format_name, flags, family):
    run_cli("convert", scenes / "val.json", "set", "--to", format_name)
    status, _, log = run_cli(
        "train", "set", *flags, "--weights", "none", "--epochs", 1, "--image-size", 64, "--no-val", "--device", "cpu"
    )
    assert status == 0 and f"Chose {family}-r18" in log


def test_an_explicit_flag_overrides_the_config_file_even_with_its_default(run_cli, scenes, tmp_path):
    write_file(
        tmp_path / "settings.yaml",
        f"data: {scenes}\nmodel: fasterrcnn-tiny\nepochs: 1\nseed: 5\naugment: strong\nval: false\n",
    )
    assert (
        run_cli("train", "--config", "settings.yaml", "--seed", 0, "--architecture.fpn_width", 16, "--out", "run")[0]
        == 0
    )
    saved_config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (saved_config["seed"], saved_config["augment"], saved_config["architecture"]["fpn_width"]) == (
        0,
        "strong",
        16,
    )
    assert run_cli("train", "--config", "run/config.yaml", "--out", "again")[0] == 0
    assert (tmp_path / "again/config.yaml").read_text() == (tmp_path / "run/config.yaml").read_text()


def test_list_flags_parse_and_the_suggested_command_is_quoted(run_cli, scenes, tmp_path):
    flags = "--lr-decay-epochs", 17, 23, "--architecture.anchor_ratios", "0.25,1"
    status, stdout, _ = run_cli("train", scenes, *flags, "--model", "fasterrcnn-tiny", "--epochs", 1, "--out", "März 1")
    saved_config = yaml.safe_load((tmp_path / "März 1/config.yaml").read_text("utf-8"))
    assert (status, saved_config["lr_decay_epochs"], saved_config["architecture"]["anchor_ratios"]) == (
        0,
        [17, 23],
        [0.25, 1],
    )
    assert shlex.split(stdout.rpartition(": ")[2]) == ["tercel", "predict", "März 1", "IMAGES"]


def test_unscored_classes_are_printed_on_one_line(capsys):
    print_scores({"box": {"AP": 0.5, "per_class": {"cat": 0.5, "dog": None, "emu": 0.0, "fox": None}}}, as_json=False)
    *_, cat_line, emu_line, unscored_classes_line = capsys.readouterr().out.splitlines()
    assert (cat_line.split(), emu_line.split()) == (
        ["cat", "0.500"],
        ["emu", "0.000"],
    ) and unscored_classes_line.endswith(": dog, fox")


def test_models_command_prints_one_line_per_preset_within_80_columns(run_cli):
    preset_names = [row["name"] for row in run_cli("models", "--json")[1]["models"]]
    lines = run_cli("models")[1].splitlines()[1 : 1 + len(preset_names)]
    assert [line.split()[0] for line in lines] == preset_names and max(map(len, lines)) <= 80


def test_bench_measures_training_and_prediction_and_writes_no_files(run_cli, tmp_path):
    status, result, _ = run_cli("bench", "ppyoloe-tiny", "--image-size", 64, "--batch-size", 2, "--json")
    assert (status, result["model"], result["image_size"], result["batch_size"]) == (0, "ppyoloe-tiny", 64, 2)
    assert min(result["train"], result["predict_one"], result["predict_many"]) > 0
    assert not list(tmp_path.iterdir())


def test_keyboard_interrupt_exits_130(run_cli, monkeypatch):
    monkeypatch.setattr("tercel.api.checking.check", Mock(side_effect=KeyboardInterrupt))
    assert run_cli("check", "set") == (130, "", "Stopped.\n")


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as another error")
def test_a_closed_pipe_exits_silently():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, "-u", "-m", "tercel", "models", "--json"]
    result = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE, check=False)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        ("train nonexistent", ["nonexistent", "Pass a dataset directory"]),
        ("train corrupt", ["val.json", "Fix it"]),
        ("train empty", ["Found no labels in empty"]),
        ("check export.zip", ["export.zip is an archive"]),
        ("train valid --modle x", ["--modle", "--model"]),
        ("train valid --model maskrcnn-r19", ["maskrcnn-r19", "Did you mean", "tercel models"]),
        ("train valid --model deeplabv3-tiny", ["not class masks"]),
        ("train valid --epochs 0", ["--epochs", "at least 1"]),
        ("train valid --epochs many", ["--epochs", "many"]),
        ("train valid --augment heavy", ["heavy", "strong"]),
        ("train valid --device 99", ["no GPU 99", "--device auto or cpu"]),
        ("train valid --config typo.yaml", ["epocs", "Did you mean 'epochs'"]),
        ("train valid --model fasterrcnn-tiny --architecture.roi_size 0", ["roi_size"]),
        ("train valid --model fasterrcnn-tiny --weights imagenet", ["--weights none"]),
        ("train valid --weights missing.safetensors", ["missing.safetensors"]),
        ("train --resume valid", ["not a run directory"]),
        ("train", ["tercel train DATA"]),
        ("eval missing_run valid", ["missing_run", "tercel train"]),
        ("eval maskrcnn-r18 valid", ["Train it first"]),
        ("predict missing missing.jpg", ["missing.jpg"]),
        ("score missing.json valid", ["missing.json"]),
        ("predict missing --format csv valid", ["before --format"]),
        ("train valid --wd 0.1", ["--wd", "--weight-decay"]),
        ("train valid --gpus 0,1", ["--gpus", "--device"]),
        ("train --data valid", ["--data", "as an argument"]),
        ("train valid epochs=3", ["'epochs=3'", "--name VALUE"]),
        ("trian valid", ["trian", "train"]),
    ],
)
def test_a_user_error_prints_a_short_message_with_the_remedy(run_cli, scenes, tmp_path, command, phrases):
    shutil.copytree(scenes, "valid"), shutil.copytree(scenes, "corrupt"), (tmp_path / "empty").mkdir()
    (tmp_path / "export.zip").touch()
    write_file(tmp_path / "corrupt/val.json", "not json"), write_file(tmp_path / "typo.yaml", "epocs: 3")
    status, stdout, stderr = run_cli(*command.split())
    assert status != 0 and not stdout and len(stderr.splitlines()) <= 5
    assert [phrase for phrase in phrases if phrase not in stderr] == []
    assert not (tmp_path / "runs").exists()


def test_check_exits_1_and_still_prints_its_results(run_cli, tmp_path):
    for stem in "ab":
        (
            write_noise_image(tmp_path / f"set/{stem}.jpg"),
            write_file(tmp_path / f"set/{stem}.xml", make_voc_xml([("[bold]:cat:", [1, 1, 9, 9])])),
        )
    status, stdout, _ = run_cli("check", "set")
    assert status == 0 and stdout.count("[bold]:cat:") == 2 and "too few" in stdout
    write_file(tmp_path / "set/b.xml", "<annotation><object>")
    status, check_result, _ = run_cli("check", "set", "--json")
    assert (status, check_result["splits"]["train"]["images"], check_result["problems"][0]["severity"]) == (
        1,
        1,
        "error",
    )
    assert "b.xml" in check_result["problems"][0]["message"] and "line 1" in check_result["problems"][0]["message"]
    assert run_cli("check", "set", "--skip-bad")[0] == 0


def test_help_models_check_and_score_never_import_torch(scenes, tmp_path):
    results_path = write_file(tmp_path / "results.json", [])
    commands = [
        ["--help"],
        *([subcommand, "--help"] for subcommand in SUBCOMMANDS),
        ["models"],
        ["check", str(scenes)],
        ["score", str(results_path), str(scenes)],
    ]
    program = (
        f"import sys; from tercel.cli.main import run; sys.exit(any(map(run, {commands})) or 'torch' in sys.modules)"
    )
    stdout = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True, encoding="utf-8"
    ).stdout
    assert "maskrcnn-r50v2" in stdout and "--no-val" in stdout and "--image-size" in stdout
    assert "Optimizer" in stdout and not re.search(r"default: (\]|None|False|\(|\{)", stdout)


def test_the_log_handler_is_installed_by_a_call_and_not_on_import(scenes):
    program = "import logging, tercel; tercel.check; assert not logging.getLogger('tercel').handlers"
    program += f"; tercel.check({str(scenes)!r}); assert logging.getLogger('tercel').handlers"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
