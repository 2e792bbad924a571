"""The predictor for a file that `tercel export` wrote."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tercel.config import DeviceConfig
from tercel.data.collate import get_padded_size
from tercel.data.imaging.intensity import map_from_uint8
from tercel.errors import CheckpointError, ConfigError
from tercel.inference.config import InferenceConfig
from tercel.inference.predictor import Predictor, PreprocessedImage
from tercel.inference.runtimes import FIELD_OUTPUT_NAMES, SUFFIXES, Outputs, open_session
from tercel.inference.single_label import ALL_LABELS_PREFIX
from tercel.masks import Size
from tercel.models.checkpoint import read_spec
from tercel.models.outputs import ModelOutput
from tercel.runtime.device import DeviceContext
from tercel.structures import Prediction, Sample
from tercel.structures.fields import Array
from tercel.tasks import BOXES

_NON_INSTANCE_OUTPUTS = {"count", "label_map", "logits", "unused"}
_FIELD_NAMES = {output_name: field_name for field_name, output_name in FIELD_OUTPUT_NAMES.items()}


class ExportedPredictor(Predictor):
    """Runs an exported model on the CPU, in the precision of its file. An OpenVINO model can also run in bf16."""

    def __init__(self, path: Path, config: DeviceConfig) -> None:
        if config.device not in ("auto", "cpu"):
            message = f"{path} runs only on the CPU, not on {config.device}. Omit --device, or specify its source run."
            raise ConfigError(message, parameter="device", value=config.device)
        uses_bf16 = config.precision == "bf16" and path.suffix.lower() == SUFFIXES["openvino"]
        if config.precision not in ("auto", "fp32") and not uses_bf16:
            message = f"{path} supports fp32 (and bf16 for OpenVINO); got {config.precision}. Omit --precision."
            raise ConfigError(message, parameter="precision", value=config.precision)
        cpu_config = DeviceConfig(device="cpu", precision="fp32", threads=config.threads)
        self.device_context = DeviceContext.from_config(cpu_config)
        self.session = open_session(path, config.threads or torch.get_num_threads(), "bf16" if uses_bf16 else "f32")
        if not {"tercel_format", "spec"} <= self.session.metadata.keys():
            message = f"{path} was not written by `tercel export`. Specify an exported model or a run directory."
            raise CheckpointError(message, parameter="model", value=path)
        try:
            self.spec = read_spec(path, self.session.metadata)
        except msgspec.DecodeError as error:
            message = f"{path} has invalid `spec` metadata ({error}). Run `tercel export` again."
            raise CheckpointError(message, parameter="model", value=path) from None

    def get_input_size(self, size: Size) -> Size:
        """Return `size` unchanged for a detector, so that evaluation includes the resize in its exported graph."""
        return size if BOXES in self.spec.output_types else super().get_input_size(size)

    def run(
        self, images: Iterable[PreprocessedImage], threshold: float | None, limit: int, config: InferenceConfig
    ) -> Iterator[Prediction]:
        if BOXES in self.spec.output_types and tuple(config.scales) != (1,):
            message = f"--scales cannot be {config.scales} for an exported detector; expected 1. Use its source run."
            raise ConfigError(message, parameter="scales", value=config.scales)
        return super().run(images, threshold, limit, config)

    def run_session(self, images: list[NDArray[np.uint8]]) -> Outputs:
        """Run the graph on 8-bit `images` of one size, converted to raw intensities if its input is raw."""
        batch, intensity_range = np.stack(images), self.spec.pixel_mapping.intensity_range
        if self.session.takes_raw_values and intensity_range:
            return self.session.run(map_from_uint8(batch, intensity_range))
        return self.session.run(batch)

    def run_network(self, samples: list[Sample], threshold: float | None, limit: int) -> ModelOutput:
        outputs: dict[str, list[Array]] = defaultdict(list)
        for _, group in groupby(samples, lambda sample: sample.size):
            for name, values in self.run_session([sample.image for sample in group]).items():
                outputs[name].extend(values)
        logits = _pad_logits(outputs["logits"], [sample.size for sample in samples]) if "logits" in outputs else None
        return replace(self.decode_instances(outputs, threshold, limit), semantic_logits=logits)

    def decode_instances(self, outputs: Mapping[str, list[Array]], threshold: float | None, limit: int) -> ModelOutput:
        """Collect the instance fields from `outputs`, with one array per image. Apply NMS if the graph does not."""
        # Evaluation needs every label of an instance. `Model.run` selects one afterwards.
        prefix = ALL_LABELS_PREFIX if ALL_LABELS_PREFIX + "scores" in outputs else ""
        keys = {name.removeprefix(prefix) for name in outputs if name.startswith(prefix)} - _NON_INSTANCE_OUTPUTS
        tensors = {name: pad_sequence([*map(torch.from_numpy, outputs[prefix + name])], True) for name in sorted(keys)}
        fields = {_FIELD_NAMES.get(name, name): tensor for name, tensor in tensors.items()}
        if not fields:
            return ModelOutput()
        fields["scores"] *= fields["scores"] > (threshold or 0)
        nms_iou = None if "count" in outputs else self.spec.architecture.postprocessing.nms_iou
        return ModelOutput(fields).select_instances(nms_iou, limit)


def _pad_logits(logits: list[Array], sizes: list[Size]) -> Tensor:
    """Stack each image's (classes, H, W) `logits` at its size in `sizes`, with zero padding."""
    padded_logits = torch.zeros(len(sizes), len(logits[0]), *get_padded_size(*sizes))
    for destination, scores, size in zip(padded_logits, map(torch.from_numpy, logits), sizes, strict=True):
        # The graph downscales an input that exceeds its maximum side, such as an upscaled test-time augmentation.
        scores = scores if scores.shape[1:] == size else F.interpolate(scores[None], size, mode="bilinear")[0]
        destination[:, : size[0], : size[1]] = scores
    return padded_logits
