"""The Tercel worker of run.py."""

import itertools
import tempfile
from pathlib import Path

import timm  # noqa: F401
import torch
from rounds import HAS_GPU, RoundTimer

import tercel
from tercel.training import trainer


def time_training(timer, job):
    """Time the full loop of `tercel train`. A long warm-up keeps the learning rate near zero."""

    class StepTimer(tercel.Callback):
        on_step_end = timer.record_step

    architecture = {"static_share": 0} if job.model.startswith("ppyoloe") else {}  # skip the ATSS phase
    settings = {"weights": job.weights or "none", "batch_size": job.batch, "image_size": job.size[0], "val": False}
    settings |= {"augment": getattr(job, "augment", "none"), "architecture": architecture, "warmup_steps": 10**6}
    output_directory = tempfile.mkdtemp(dir=job.work_directory)
    tercel.train(job.data, model=job.model, epochs=1000, out=output_directory, callbacks=[StepTimer()], **settings)


def time_training_step(timer, job):
    """Time only the training step, on preloaded batches."""

    def run_steps(self):
        count = job.warmup_steps + job.rounds * (job.untimed_steps + job.steps)
        batches = [batch.to(self.device_context.device) for batch in itertools.islice(self.loader, count)]
        with self.train_step.configure_device(self.status.steps):
            for batch in itertools.cycle(batches):
                self.train_step(batch, 1e-9)
                timer.record_step()

    trainer.Trainer.fit = run_steps
    time_training(timer, job)


def load_model(job):
    if not job.weights:
        return tercel.Model(tercel.create_model(job.model, job.classes, weights="none", image_size=job.size[0]))
    network = tercel.load(job.weights, device="cpu").network
    resized_network = tercel.create_model(job.model, network.classes, weights=job.weights, image_size=job.size[0])
    return tercel.Model(resized_network)


def time_prediction(timer, job):
    """Time prediction at the baseline's default threshold, including mask pasting as in torchvision."""
    model, paths = load_model(job), itertools.cycle(sorted(Path(job.data).glob("train/*.jpg")))

    def run_step():
        batch_paths = list(itertools.islice(paths, job.batch))
        predictions = (
            model.predict(batch_paths, job.threshold)
            if job.batch > 1
            else [model.predict(batch_paths[0], job.threshold)]
        )
        return [item.masks for item in predictions]

    timer.repeat_step(run_step)


def time_validation(timer, job):
    model = load_model(job)
    timer.repeat_step(lambda: tercel.evaluate(model, job.data))


if __name__ == "__main__":
    if HAS_GPU:
        torch.cuda.init()
    timer = RoundTimer()
    benchmarks = {
        "train": time_training,
        "step": time_training_step,
        "predict": time_prediction,
        "validate": time_validation,
    }
    benchmarks[timer.job.work](timer, timer.job)
