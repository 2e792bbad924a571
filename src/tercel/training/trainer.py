"""The training loop."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import msgspec

from tercel.config import TrainConfig
from tercel.data.loader import Loader
from tercel.data.split import Split
from tercel.data.transforms.augment import Augment
from tercel.errors import ResourceError
from tercel.evaluation.evaluator import DatasetEvaluator, format_summary, get_primary_metric
from tercel.models.base import Network
from tercel.models.spec import ModelSpec
from tercel.runs.directory import BEST_WEIGHTS, LAST_WEIGHTS, RunDirectory
from tercel.runtime.device import DeviceContext, is_out_of_memory
from tercel.structures import Batch
from tercel.training.callbacks import Callback, Status
from tercel.training.checkpoint import Checkpointer
from tercel.training.lr_scheduler import LRSchedule
from tercel.training.metric_logger import MetricLogger
from tercel.training.precise_bn import update_final_statistics
from tercel.training.process_lock import process_lock
from tercel.training.pruning import MagnitudePruner
from tercel.training.run import Run
from tercel.training.signal_handler import SignalHandler, raise_for_signal
from tercel.training.step import TrainStep
from tercel.training.validation import BestCheckpoint, Validator, select_best_checkpoint
from tercel.utils.console import ProgressCallback, format_command, log, show_progress


class Trainer:
    """Trains a network in a run directory, from its last checkpoint if any. `config` must be fully resolved.

    Every rank runs it; only rank 0 writes files and calls the callbacks. `initial_spec` is given if the initial weights
    were trained on every class: they are then validated at step 0, and are a candidate for the best weights.
    """

    def __init__(
        self,
        network: Network,
        splits: tuple[Split, Split | None],
        config: TrainConfig,
        device_context: DeviceContext,
        run: Run,
        callbacks: Sequence[Callback] = (),
        initial_spec: ModelSpec | None = None,
    ) -> None:
        self.network, self.config, self.device_context, self.run = network, config, device_context, run
        self.distributed = device_context.distributed
        self.callbacks = callbacks if self.distributed.is_main_process else ()
        self.loader = Loader(
            splits[0],
            msgspec.convert(config.batch_size, int),
            transform=Augment(network.framing, config.augment),
            seed=config.seed,
            workers=config.workers,
            pin_memory=device_context.device.type == "cuda",
            cache_gb=config.cache_gb * 0.8,
        )
        self.validator = Validator(splits[1], config, device_context) if splits[1] else None
        self.train_step = TrainStep(network, config, device_context)
        self.schedule = LRSchedule.from_config(config, len(self.loader))
        self.status = status = Status(run.path, self.schedule.epochs, self.schedule.epochs * len(self.loader))
        self.pruner = MagnitudePruner(config, status.steps, self.train_step.update)
        data_summary = {"classes": list(network.classes), "images": len(splits[0])}
        self.checkpointer = Checkpointer(run, self.train_step, data_summary)
        self._signal_handler, self._initial_spec, self._phase = SignalHandler(), initial_spec, ""
        self._is_stopping_all_ranks, self._completed_epochs = False, 0
        """`_completed_epochs` counts the epochs that have been trained, validated and saved."""
        self._has_unsaved_steps = False
        """Whether steps have completed since the last checkpoint. False during a step, when state is inconsistent."""
        if position := self.checkpointer.restore_state():
            status.step, self._completed_epochs = position
            status.epoch = self._completed_epochs
            log.info(f"Resuming after step {status.step} of {status.steps}.")
        self.metric_logger = MetricLogger(status, self.train_step, config)

    def fit(self) -> None:
        status = self.status
        with ExitStack() as stack:
            stack.enter_context(self._signal_handler.install())
            stack.callback(self.train_step.executor.reset)
            advance_progress = stack.enter_context(show_progress("Training", status.steps, status.step))
            self._run_callbacks("on_run_start")
            stack.callback(self._run_callbacks, "on_run_end")
            stack.enter_context(self._checkpoint_on_error())
            if self.validator and self._initial_spec and status.step == 0:
                self._validate_initial_weights(self.validator, self._initial_spec)
            if self.validator and self.checkpointer.is_best_missing:
                self._run_validation(self.validator)
                if self.distributed.is_main_process:
                    self._save_checkpoint()
            while self._completed_epochs < status.epochs and not self._should_stop():
                status.epoch = self._completed_epochs + 1
                if status.step < status.epoch * len(self.loader):
                    self._run_callbacks("on_epoch_start")
                    with self.train_step.configure_device(status.steps):
                        self._train_epoch(advance_progress)
                self._finish_epoch()
                self._run_callbacks("on_epoch_end")
            self._record_phase("finished")
            status.finished = True
        best_result, best_trained = self.checkpointer.best, self.checkpointer.trained
        self.run.scores = best_result.scores
        if best_trained.scores and best_result is not best_trained:
            trained_score = get_primary_metric(best_trained.scores)
            initial_score = get_primary_metric(best_result.scores)
            log.warning(
                f"Training did not improve on the initial weights (validation score {trained_score:.3f} against "
                f"{initial_score:.3f}), so {BEST_WEIGHTS} contains them. The trained weights are in {LAST_WEIGHTS}."
            )
        # A signal that arrived after the last step must still stop the caller.
        if self._signal_handler.signal_number:
            raise_for_signal(self._signal_handler.signal_number)

    def _run_callbacks(self, hook_name: str) -> None:
        for callback in self.callbacks:
            with process_lock.suspend():
                getattr(callback, hook_name, lambda _: None)(self.status)

    def _should_stop(self) -> bool:
        """Return whether any rank has requested early stopping, or `patience` is exceeded."""
        patience = self.config.patience
        if has_plateaued := bool(patience and self.checkpointer.trained.plateau_length >= patience):
            log.info(f"Stopping early: the score has not improved in {patience} validations.")
        return bool(self.distributed.all_reduce_max(self.status.stop or has_plateaued)[0])

    @contextmanager
    def _checkpoint_on_error(self) -> Iterator[None]:
        """On any exception, save the completed steps and log the command that resumes the run."""
        resume_command = format_command("train", "--resume", self.run.path)
        try:
            yield
        except BaseException as error:
            if self._should_save():
                self._save_checkpoint()
                log.info(f"Saved step {self.status.step} of {self.status.steps}. To resume: {resume_command}")
            if self._is_stopping_all_ranks:  # torchrun kills rank 0 if another rank exits while it saves.
                self.distributed.barrier()
            if not is_out_of_memory(error):
                raise
            message = f"{self.device_context.device} ran out of memory. Restart with a smaller --image-size or --model"
            if self.train_step.has_sync_norm:
                message += f", or continue with `{resume_command} --accumulate {2 * self.train_step.micro_batch_count}`"
            raise ResourceError(f"{message}.", parameter="image_size", value=self.config.image_size) from None

    def _train_epoch(self, advance_progress: ProgressCallback) -> None:
        status, config, loader = self.status, self.config, self.loader
        uses_mixup = status.epoch <= status.epochs - (config.no_mixup_epochs or 0)
        loader.transform = Augment(self.network.framing, config.augment, config.mixup * uses_mixup)
        self.metric_logger.start_epoch()
        wait_start = time.perf_counter()
        for batch in loader.batches(status.epoch - 1, status.step % len(loader)):
            status.data_seconds, status.lr = time.perf_counter() - wait_start, self.schedule(status.step)
            self._sync_rank_state()
            self._run_callbacks("on_step_start")
            self._run_step(batch)
            status.batch_seconds = time.perf_counter() - wait_start
            loss_text = f"  loss {status.losses['loss']:.3f}" if status.losses else ""
            advance_progress(note=f"epoch {status.epoch}/{status.epochs}{loss_text}")
            self._run_callbacks("on_step_end")
            wait_start = time.perf_counter()
        self.metric_logger.log_epoch()

    def _run_step(self, batch: Batch) -> None:
        """Train on `batch` with a per-step seed, so that resuming needs no RNG state and works at any world size."""
        status, self._has_unsaved_steps = self.status, False
        self.device_context.set_seed(self.config.seed, status.step, self.distributed.rank)
        self.pruner.prune_weights(status.step)
        self.train_step(batch, status.lr, status.step / status.steps)
        status.step += 1
        self._record_phase("training")
        self.metric_logger.log_step(len(batch) * self.distributed.world_size, status.step % len(self.loader) == 0)
        self._has_unsaved_steps = True

    def _sync_rank_state(self) -> None:
        """Exit if any rank received a signal, use the highest micro-batch count, and save if `save_minutes` elapsed."""
        local_state = self._signal_handler.signal_number, self.train_step.micro_batch_count
        signal_number, self.train_step.micro_batch_count = self.distributed.all_reduce_max(*local_state)
        if signal_number:
            self._is_stopping_all_ranks = True
            raise_for_signal(signal_number)
        if time.monotonic() - self.checkpointer.save_time > self.config.save_minutes * 60 and self._should_save():
            self._save_checkpoint()

    def _should_save(self) -> bool:
        return self._has_unsaved_steps and self.distributed.is_main_process and not self.metric_logger.is_diverging

    def _finish_epoch(self) -> None:
        status = self.status
        is_last = status.epoch == status.epochs or self.distributed.all_reduce_max(status.stop)[0]
        if self.distributed.broadcast_object(self.metric_logger.is_diverging and self.run.has_state) and not is_last:
            self._completed_epochs = status.epoch  # Keep the last finite checkpoint. The run may still recover.
            return
        if status.epoch == status.epochs:
            self.loader.transform = Augment(self.network.framing, self.config.augment)
            update_final_statistics(self.train_step, self.loader, status, self.config.seed)
        if self.validator and (is_last or status.epoch % (self.config.val_interval or 1) == 0):
            self._run_validation(self.validator)
        self._completed_epochs, self._has_unsaved_steps = status.epoch, False
        if self.distributed.is_main_process:
            self._save_checkpoint()

    def _evaluate_ema_weights(self, validator: Validator) -> tuple[DatasetEvaluator, BestCheckpoint, float | None]:
        """Return the evaluator (complete on rank 0 only), the result and the validation loss of the EMA weights."""
        step = self.status.step
        with self.train_step.update.use_ema_weights(), self._signal_handler.raise_immediately():
            evaluator = validator.evaluate_network(self.network)
            val_loss = validator.compute_loss(self.network) if self.config.val_loss else None
            is_main_process = self.distributed.is_main_process
            result = (evaluator.evaluate(), evaluator.find_best_threshold()) if is_main_process else ({}, None)
            scores, threshold = self.distributed.broadcast_object(result)
        is_fully_pruned = self.pruner.get_sparsity(step - 1) == self.pruner.target_sparsity
        return evaluator, BestCheckpoint(scores, step, threshold, is_fully_pruned=is_fully_pruned), val_loss

    def _validate_initial_weights(self, validator: Validator, initial_spec: ModelSpec) -> None:
        """Validate the initial weights with `validator`, and save a checkpoint at step 0. No callback is called."""
        start_time = time.perf_counter()
        evaluator, result, val_loss = self._evaluate_ema_weights(validator)
        threshold = initial_spec.threshold if result.threshold is None else result.threshold
        self.checkpointer.initial = replace(result, threshold=threshold)
        log.info(f"Initial weights: {format_summary(result.scores)}")
        self.metric_logger.log_validation(result.scores, val_loss, time.perf_counter() - start_time)
        if self.distributed.is_main_process:
            self.checkpointer.best_evaluator = evaluator
            self._save_checkpoint()

    def _run_validation(self, validator: Validator) -> None:
        status, start_time, self._has_unsaved_steps = self.status, time.perf_counter(), True
        self._run_callbacks("on_validation_start")
        evaluator, result, status.val_loss = self._evaluate_ema_weights(validator)
        status.scores, best_trained = result.scores, self.checkpointer.trained.merge_result(result)
        is_best = select_best_checkpoint(self.checkpointer.initial, best_trained).step == status.step
        loss_text = "" if status.val_loss is None else f", loss {status.val_loss:.3f}"
        log.info(f"  validation: {format_summary(status.scores)}{loss_text}{' (best)' if is_best else ''}")
        self._run_callbacks("on_validation_end")
        self.metric_logger.log_validation(status.scores, status.val_loss, time.perf_counter() - start_time)
        if is_best and self.distributed.is_main_process:
            self.checkpointer.best_evaluator = evaluator
        self.checkpointer.trained = best_trained

    def _save_checkpoint(self) -> None:
        self._has_unsaved_steps = False
        self.checkpointer.save(self.status.step, self._completed_epochs)

    def _record_phase(self, phase: str) -> None:
        if self.distributed.is_main_process and phase != self._phase:
            RunDirectory(self.run.path).update_status(phase=phase)
        self._phase = phase
