import os
import socket
from pathlib import Path

import pytest
import torch

import tercel
from tercel.data.synthetic import write_scenes
from tercel.utils.console import configure_logging

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

configure_logging()

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["TERCEL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def block_downloads():
    """Point the weights mirror at a closed loopback port."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        os.environ.update(TERCEL_WEIGHTS_URL=f"http://127.0.0.1:{closed_socket.getsockname()[1]}", no_proxy="127.0.0.1")
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real datasets, which is not part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the datasets in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), {"train": 16, "val": 6})


@pytest.fixture(scope="session")
def trained_run(scenes, tmp_path_factory):
    """A short Mask R-CNN run whose model detects some objects."""
    return tercel.train(scenes, model="maskrcnn-tiny", epochs=8, val_interval=4, out=tmp_path_factory.mktemp("run"))
