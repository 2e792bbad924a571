"""Device selection and error handling, with mocked GPUs, network interfaces, torchrun and third-party services."""

import os
import pickle
import socket
import sys
from types import SimpleNamespace

import cloudpickle
import psutil
import pytest
import torch

from tercel import TercelError
from tercel.api import launch
from tercel.config import DeviceConfig
from tercel.distributed import context, network_interface
from tercel.runtime.device import DeviceContext, get_job_device
from tercel.training.loggers import WeightsAndBiases


@pytest.fixture
def fake_gpus(monkeypatch):
    state = SimpleNamespace(count=4, capability=(8, 9))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: state.count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Mock GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    return state


def set_rank_environment(monkeypatch, local_rank, local_world_size=3, world_size=3):
    for name, value in {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_world_size,
        "WORLD_SIZE": world_size,
    }.items():
        monkeypatch.setenv(name, str(value))


def choose_device(device_name):
    return str(DeviceContext.from_config(DeviceConfig(device=device_name, precision="fp32")).device)


@pytest.mark.parametrize(
    ("device_name", "is_from_file", "expected"),
    [
        ("0", False, [0, 1, 2]),
        ("cuda:0", False, [0, 1, 2]),
        ("3", True, [0, 1, 2]),
        ("0,1", True, [0, 1, 2]),
        ("3,2,1", True, [3, 2, 1]),
    ],
)
def test_each_local_rank_is_assigned_a_distinct_gpu(fake_gpus, monkeypatch, device_name, is_from_file, expected):
    for local_rank, index in enumerate(expected):
        set_rank_environment(monkeypatch, local_rank)
        assert choose_device(get_job_device(device_name, is_from_file)) == f"cuda:{index}"


def test_explicit_per_rank_gpu_is_preserved(fake_gpus, monkeypatch):
    set_rank_environment(monkeypatch, 2)
    assert choose_device(get_job_device("3")) == "cuda:3"
    fake_gpus.count = 1
    assert choose_device(get_job_device("0")) == "cuda:0"


@pytest.mark.parametrize(("capability", "remedy"), [((6, 1), "whl/cu126"), ((7, 0), "whl/cu126"), ((3, 7), "No build")])
def test_unsupported_gpu_architecture_error_includes_a_remedy(fake_gpus, capsys, capability, remedy):
    fake_gpus.capability = capability
    with pytest.raises(TercelError, match=f"Mock GPU.*{remedy}"):
        choose_device("0")
    assert choose_device("auto") == "cpu" and remedy in capsys.readouterr().err


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_a_compatible_gpu_is_used(fake_gpus, capability):
    fake_gpus.capability = capability
    assert choose_device("auto") == "cuda:0"


@pytest.mark.parametrize(
    ("host_addresses", "environment", "expected"),
    [
        (["10.0.0.2"], {}, None),
        (["127.0.1.1"], {"GLOO_SOCKET_IFNAME": "eth0"}, None),
        (["127.0.1.1"], {}, "eth1"),
        ([], {}, "eth1"),
        (["127.0.1.1"], {"MASTER_ADDR": "node"}, "eth0"),
        (["127.0.1.1"], {"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        (["127.0.1.1"], {"NCCL_SOCKET_IFNAME": "^eth,docker"}, "ib0"),
        (["127.0.1.1"], {"NCCL_SOCKET_IFNAME": "=eth0"}, "eth0"),
    ],
)
def test_gloo_is_configured_with_a_routable_interface(monkeypatch, host_addresses, environment, expected):
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.2", "eth1": "10.0.1.2", "ib0": "10.0.2.2"}
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
        for name, address in interfaces.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(interfaces, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostname", lambda: "node")
    monkeypatch.setattr(network_interface, "_resolve_host", {"node": host_addresses, "first": ["10.0.1.1"]}.get)
    for name, value in (
        {"MASTER_ADDR": "first", "GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": ""} | environment
    ).items():
        monkeypatch.setenv(name, value)
    assert network_interface.find_gloo_interface() == expected


@pytest.mark.parametrize(
    ("reason", "remedy"), [("Gloo connectFullMesh failed", "GLOO_SOCKET_IFNAME"), ("Duplicate GPU", "--device auto")]
)
def test_connection_error_includes_a_remedy(monkeypatch, reason, remedy):
    def raise_error(*_, **__):
        raise RuntimeError(reason)

    set_rank_environment(monkeypatch, 0)
    monkeypatch.setattr(torch.distributed, "init_process_group", raise_error)
    with pytest.raises(TercelError, match=f"{reason}\n.*{remedy}"), context.init_distributed(torch.device("cpu")):
        pass


@pytest.mark.parametrize(
    ("rank", "error", "exit_status"), [(1, SystemExit(143), 0), (0, SystemExit(143), 1), (1, OSError(), 1)]
)
def test_a_stopped_rank_does_not_make_torchrun_kill_rank_0(tmp_path, monkeypatch, rank, error, exit_status):
    def raise_error():
        raise error

    (tmp_path / "function").write_bytes(
        pickle.dumps((sys.path, sys.argv, launch.log.level, cloudpickle.dumps(raise_error)))
    )
    environment = {"RANK": str(rank)}
    stub = SimpleNamespace(dup=int, dup2=max, open=lambda *_: 0, devnull=os.devnull, O_RDONLY=0, environ=environment)
    monkeypatch.setattr(launch, "os", stub)
    monkeypatch.setattr(launch, "_terminate_on_eof", int)
    assert launch._run_rank(tmp_path) == exit_status


def test_wandb_login_error_includes_the_remedies(tmp_path, monkeypatch):
    def raise_error(**_):
        raise PermissionError("No API key configured.")

    monkeypatch.setattr("tercel.training.loggers.require_extra", lambda *_: None)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=raise_error, Error=PermissionError))
    (tmp_path / "config.yaml").write_text("epochs: 1")
    with pytest.raises(TercelError, match=r"No API key.*\n.*wandb login.*WANDB_MODE=offline"):
        WeightsAndBiases().on_run_start(SimpleNamespace(path=tmp_path))


def test_a_failed_openvino_write_is_an_os_error(tmp_path, monkeypatch):
    from unittest.mock import MagicMock

    from tercel.exporter import formats

    openvino = MagicMock(**{"save_model.side_effect": RuntimeError("basic_ios::clear: iostream error")})
    monkeypatch.setattr(formats, "import_openvino", lambda: openvino)
    with pytest.raises(OSError, match="iostream error"):
        formats.save_model(MagicMock(), tmp_path / "model.xml", {})
