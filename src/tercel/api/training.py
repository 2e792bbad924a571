"""`tercel.train`."""

import logging
import logging.handlers
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tercel.api.launch import get_launch_world_size, launch
from tercel.api.planning import Plan, make_plan
from tercel.api.reporting import report_run
from tercel.config import DataConfig, TrainConfig, build_config, extract_config
from tercel.distributed.context import init_distributed
from tercel.errors import CheckpointError, ConfigError, DataError, format_count
from tercel.models.checkpoint import find_weights, load_weights
from tercel.models.pretrained import fetch_weights
from tercel.models.spec import ModelSpec
from tercel.reports.model_report import get_report_paths
from tercel.reports.page import check_replaceable
from tercel.runs.directory import CONFIG, ENVIRONMENT, RunDirectory
from tercel.runtime.device import DeviceContext, get_job_device
from tercel.training import environment, loggers
from tercel.training.callbacks import Callback
from tercel.training.process_lock import process_lock
from tercel.training.run import Run, make_run_directory
from tercel.training.trainer import Trainer
from tercel.utils.console import capture_log, configure_logging, log
from tercel.utils.file_io import StrPath, read_yaml

_CHANGEABLE_ON_RESUME = {
    *("device", "precision", "threads", "workers", "graph", "accumulate", "cache_gb", "skip_bad", "sync_norm"),
    *("save_minutes", "track", "profile", "first_page"),
}


def train(
    data: Any = None,
    *,
    out: StrPath | None = None,
    config: StrPath | None = None,
    resume: StrPath | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Train a model, and return its run.

    Args:
        data: A dataset directory, an annotation file, a `Dataset` or a sequence of samples.
        out: The run directory. Default: a new directory under runs/.
        config: A YAML file of settings.
        resume: A run directory to continue from its last checkpoint.
        callbacks: Hooks that are called during training.
        **settings: The fields of `TrainConfig`. They override those in `config`.
    """
    configure_logging()
    run = None if resume is None else Run(Path(resume).expanduser())
    if run:
        explicit_keys = {*settings, *(name for name, value in (("out", out), ("config", config)) if value)}
        config = _get_resumed_config_path(run.path, explicit_keys)
    file_content = read_yaml(Path(config).expanduser()) if config else {}
    file_settings = {str(key).replace("-", "_"): value for key, value in file_content.items()}
    saved_data = file_settings.pop("data", None)
    if (data := saved_data if data is None else data) is None:
        raise ConfigError("Specify the data to train on, as in: tercel train DATA", parameter="data")
    train_config = build_config(TrainConfig, file_settings | settings)
    device = get_job_device(train_config.device, is_from_file="device" not in settings)
    train_config = replace(train_config, device=device)
    callbacks = [*callbacks, *loggers.build_callbacks(train_config)]
    train_fn = partial(_train_as_rank, data, train_config, out, run, callbacks)
    return launch(train_fn, world_size) if (world_size := get_launch_world_size(train_config.device)) else train_fn()


def _get_resumed_config_path(run_path: Path, explicit_keys: set[str]) -> Path:
    if not RunDirectory(run_path).is_run:
        message = f"--resume {run_path} is not a run directory: it has no {CONFIG}."
        raise CheckpointError(message, parameter="resume", value=run_path)
    # A run of format 1 may need a data setting that did not exist when it began.
    new_keys = vars(DataConfig()).keys() - RunDirectory(run_path).read_data_settings().keys()
    if immutable_keys := sorted(explicit_keys - _CHANGEABLE_ON_RESUME - new_keys):
        flag = f"--{immutable_keys[0].replace('_', '-')}"
        message = f"A resumed run keeps its settings, so {flag} cannot be specified."
        raise ConfigError(f"{message} To train further, use --weights {run_path}.", parameter=immutable_keys[0])
    return run_path / CONFIG


def _train_as_rank(
    data: Any, config: TrainConfig, out: StrPath | None, run: Run | None, callbacks: Sequence[Callback]
) -> Run:
    device_context = DeviceContext.from_config(config)
    data_path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    device, threads = device_context.device, device_context.threads
    with process_lock.hold() as default_threads, init_distributed(device) as distributed, ExitStack() as stack:
        if distributed.is_main_process and run:
            stack.enter_context(RunDirectory(run.path).hold_lock())
            RunDirectory(run.path).check_resumable()
        elif distributed.is_main_process:
            Run.check_output_available(out)
        threads = threads or (environment.read_recorded_thread_count(run.path, distributed.world_size) if run else None)
        device_context = replace(device_context, distributed=distributed, threads=threads or default_threads)
        devices = [device] if device.type == "cuda" else []
        with device_context.apply_process_settings(), torch.random.fork_rng(devices), torch.enable_grad():
            device_context.set_seed(config.seed)
            log_buffer = logging.handlers.BufferingHandler(sys.maxsize)
            with capture_log(log_buffer), distributed.local_main_process_first():
                plan = make_plan(data, config, device_context, run)
            plan = _synchronize_plan(plan, device_context)
            needs_initial_spec = not (run and run.has_state) and distributed.is_main_process
            initial_spec = distributed.broadcast_object(_load_initial_spec(plan) if needs_initial_spec else None)
            run = run or distributed.broadcast_object(
                _create_run(data_path, plan, device_context, out, stack) if distributed.is_main_process else None
            )
            assert run
            with run.logging(log_buffer.buffer) if distributed.is_main_process else nullcontext():
                _log_plan(plan, device_context, run)
                trainer = Trainer(plan.network, plan.splits, plan.config, device_context, run, callbacks, initial_spec)
                if distributed.is_main_process:
                    RunDirectory(run.path).update_data(data_path, extract_config(DataConfig, plan.config))
                trainer.fit()
                del trainer  # Free the optimizer state before the report is built.
                if distributed.is_main_process:
                    report_run(run.path, plan.dataset, plan.splits[1], device_context)
        distributed.barrier()  # No rank returns before the files are written.
    return run


def _synchronize_plan(plan: Plan, device_context: DeviceContext) -> Plan:
    """Return `plan` with rank 0's config. Raise if the ranks' data differ, since unequal step counts deadlock."""
    local_summary = plan.dataset.classes, [len(split or ()) for split in plan.splits]
    config, main_summary = device_context.distributed.broadcast_object((plan.config, local_summary))
    if local_summary != main_summary:
        problem = f"Rank {device_context.distributed.rank} reads different classes or images in {plan.dataset.root}"
        counts = f"split sizes {local_summary[1]} versus {main_summary[1]}"
        message = f"{problem} than rank 0 does ({counts}). Use the same data on every node."
        raise DataError(message, parameter="data", value=plan.dataset.root)
    return replace(plan, config=config)


def _create_run(
    data_path: Path | None, plan: Plan, device_context: DeviceContext, out: StrPath | None, stack: ExitStack
) -> Run:
    """Create the run directory, and keep it locked until `stack` closes."""
    path = make_run_directory(out, plan.config)
    check_replaceable(get_report_paths(path))
    stack.enter_context(RunDirectory(path).hold_lock())
    files = {ENVIRONMENT: environment.collect_environment(device_context)} | plan.files
    return Run.create(path, plan.config, data_path, files)


def _log_plan(plan: Plan, device_context: DeviceContext, run: Run) -> None:
    config, world_size = plan.config, device_context.distributed.world_size
    assert config.epochs and config.batch_size
    devices = device_context.device if world_size == 1 else f"{world_size} {device_context.device.type} ranks"
    log.info(
        f"Training {config.model} from {'random' if config.weights == 'none' else config.weights} weights on {devices} "
        f"in {device_context.precision}: {format_count(config.epochs, 'epoch')}, batch {config.batch_size}, size "
        f"{config.image_size}, {config.optimizer} at {config.lr:g}. Writing to {run.path}"
    )
    if duplicate_count := -config.batch_size % world_size:
        log.warning(f"--batch-size is not divisible by {world_size} ranks, so {duplicate_count} images are used twice.")


def _load_initial_spec(plan: Plan) -> ModelSpec | None:
    """Return the spec of the initial weights if they cover all classes and `plan` has a validation split."""
    weights = str(plan.config.weights)
    if not plan.splits[1] or weights in ("imagenet", "none"):
        return None
    spec, _ = load_weights(fetch_weights(plan.network.spec.name) if weights == "coco" else find_weights(weights))
    known_classes = {name.casefold() for name in spec.classes}
    return spec if all(name.casefold() in known_classes for name in plan.network.classes) else None
