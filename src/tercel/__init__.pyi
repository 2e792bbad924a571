from .api.benchmark import bench
from .api.checking import check
from .api.conversion import convert
from .api.demo import demo
from .api.evaluation import evaluate
from .api.exporting import export
from .api.loading import load
from .api.prediction import predict
from .api.reporting import report
from .api.scoring import score
from .api.training import train
from .data.dataset import Dataset
from .data.loader import Loader
from .data.transforms.augment import Augment
from .errors import TercelError
from .inference.model import Model
from .models.factory import create_model
from .structures import Batch, Losses, Prediction, Sample, to_paddle
from .training.callbacks import Callback, Status
from .training.loggers import TensorBoard, WeightsAndBiases
from .training.run import Run

__version__: str

__all__ = [
    "Augment",
    "Batch",
    "Callback",
    "Dataset",
    "Loader",
    "Losses",
    "Model",
    "Prediction",
    "Run",
    "Sample",
    "Status",
    "TensorBoard",
    "TercelError",
    "WeightsAndBiases",
    "bench",
    "check",
    "convert",
    "create_model",
    "demo",
    "evaluate",
    "export",
    "load",
    "predict",
    "report",
    "score",
    "to_paddle",
    "train",
]
