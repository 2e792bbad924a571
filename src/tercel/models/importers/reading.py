"""Reading tensors from other toolkits' weights files, without executing any code from them."""

import argparse
import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from tercel.errors import CheckpointError
from tercel.models.importers.common import StateDict, make_weights_error

_TORCH_MAGIC_NUMBERS = (b"PK\3\4", b"\x80\2\x8a\x0a")
"""The magic numbers of a zip archive, and of the serialization format before PyTorch 1.6."""
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")
_WRAPPER_PREFIXES = re.compile(r"^((module|model|_orig_mod)\.)+")


class _PickleStub:
    """Records the arguments of a NumPy object, whose real constructor does not validate pickled input."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayStub(_PickleStub):
    def to_tensor(self) -> Tensor:
        _, shape, dtype, is_fortran_order, content = self.state
        if not re.fullmatch(r"[fiub]\d", type_code := dtype.arguments[0]):
            raise ValueError(f"dtype {type_code!r} is not numeric; expected a float, integer or boolean type code")
        order: Literal["F", "C"] = "F" if is_fortran_order else "C"
        values = np.frombuffer(content, dtype.state[1] + type_code).reshape(shape, order=order)
        return torch.from_numpy(values.astype(type_code))


def _encode_latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


_NUMPY_STUBS = {"numpy.ndarray": _PickleStub, "numpy.dtype": _PickleStub} | {
    f"numpy.{core}.multiarray.{name}": stub
    for core in ("core", "_core")
    for name, stub in (("_reconstruct", _ArrayStub), ("scalar", _PickleStub))
}
_ALLOWED_GLOBALS = _NUMPY_STUBS | {"collections.OrderedDict": OrderedDict, "_codecs.encode": _encode_latin1}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]


def is_safetensors(path: Path) -> bool:
    return _read_magic_number(path)[8:] == b"{"


def read_tensors(path: Path) -> StateDict:
    """Return the float32 tensors of the state dict or checkpoint at `path`, by name, without wrapper prefixes."""
    try:
        return _extract_state_dict(_load_file(path))
    except CheckpointError:
        raise
    except Exception as error:  # a corrupt pickle can raise almost any exception type
        if isinstance(error, pickle.UnpicklingError) and (match := re.search(r"GLOBAL ([\w.]+)", str(error))):
            problem = f"references code ({match[1]}), which Tercel never executes."
            remedy = "If you trust the file, save only its weights: torch.save(model.state_dict(), PATH)."
            raise make_weights_error(path, f"{problem} {remedy}") from None
        remedy = "Specify a Tercel run, or weights that torchvision or PaddleDetection saved."
        raise make_weights_error(path, f"is truncated, corrupt or not a weights file. {remedy}") from None


def _read_magic_number(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(9)
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Check its permissions."
        raise CheckpointError(message, parameter="weights", value=path) from None


def _load_file(path: Path) -> Any:
    if is_safetensors(path):
        return load_file(path)
    with path.open("rb") as file:
        if not _read_magic_number(path).startswith(_TORCH_MAGIC_NUMBERS):
            return _Unpickler(file).load()
        # Training checkpoints also hold their argparse arguments, and metrics as NumPy scalars.
        safe_globals: list[Any] = [(argparse.Namespace, "argparse.Namespace")]
        safe_globals += [(stub, name) for name, stub in _NUMPY_STUBS.items()]
        with torch.serialization.safe_globals(safe_globals), warnings.catch_warnings(action="ignore"):
            return torch.load(file, "cpu", weights_only=True)


def _extract_state_dict(content: Any) -> StateDict:
    content = next((content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), dict)), content)
    if any(isinstance(value, Tensor) and value.nbytes > value.untyped_storage().nbytes() for value in content.values()):
        raise ValueError("a tensor in the state dict has `nbytes` greater than the size of its storage")
    values = {name: value.to_tensor() if isinstance(value, _ArrayStub) else value for name, value in content.items()}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    return {_WRAPPER_PREFIXES.sub("", name): tensor.detach().float() for name, tensor in tensors.items()}
