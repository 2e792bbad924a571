"""The data that passes between layers. Boxes are float32 xyxy pixels, sizes are (height, width), and images are RGB."""

from tercel.structures.batch import Batch
from tercel.structures.fields import FIELD_TYPES, CoordinateTransform, FieldType
from tercel.structures.instances import Instances
from tercel.structures.losses import Losses
from tercel.structures.prediction import Prediction, to_paddle
from tercel.structures.sample import IGNORE_INDEX, Sample

__all__ = [
    "FIELD_TYPES",
    "IGNORE_INDEX",
    "Batch",
    "CoordinateTransform",
    "FieldType",
    "Instances",
    "Losses",
    "Prediction",
    "Sample",
    "to_paddle",
]
