"""Downloading published weights, from a server on the loopback address."""

import hashlib
import os
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

import pytest
import requests
import torch
from support.third_party import build_torchvision_rcnn, save_checkpoint, write_paddle_file
from torch.testing import assert_close
from torchvision.models import get_model_weights

import tercel
from tercel import create_model
from tercel.errors import CheckpointError, ConfigError, ResourceError
from tercel.models.factory import get_default_weights
from tercel.models.pretrained import fetch_weights
from tercel.models.registry import FAMILIES, list_presets, list_pretrained_weights

PRESET_NAME = "ppyoloeplus-s"
RCNN_WEIGHTS = FAMILIES["rcnn"].pretrained_weights


class WeightsRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        self.server.user_agent = self.headers["User-Agent"]
        self.send_response(self.server.status)
        self.send_header("Content-Length", len(self.server.content) + self.server.missing_byte_count)
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def weights_bytes(tmp_path_factory):
    return write_paddle_file(tmp_path_factory.mktemp("paddle") / "model").read_bytes()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


@pytest.fixture
def server(weights_bytes, monkeypatch):
    with TCPServer(
        ("127.0.0.1", 0), WeightsRequestHandler
    ) as server:  # HTTPServer looks up its host name, slowly on macOS
        server.content, server.status, server.missing_byte_count, server.requested_paths = weights_bytes, 200, 0, []
        monkeypatch.setenv("TERCEL_WEIGHTS_URL", f"http://127.0.0.1:{server.server_address[1]}/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_urls_and_hashes_match_torchvision():
    backbone_names = {"r50": "resnet50", "r101": "resnet101", "r50v2": "resnet50"}
    for preset_name, weights in list_pretrained_weights().items():
        family, size = preset_name.split("-")
        if size in backbone_names:
            torchvision_name = f"{family}_{backbone_names[size]}{'_fpn' * ('rcnn' in family)}{'_v2' * ('v2' in size)}"
            assert weights.url == get_model_weights(torchvision_name).DEFAULT.url
            assert weights.url.endswith(f"-{weights.sha256}.pth")
    assert len(list_pretrained_weights()) == 14 and set(list_pretrained_weights()) < set(list_presets())


def test_default_weights_fall_back_from_coco_to_imagenet_to_none():
    preset_names = ("maskrcnn-r50", "maskrcnn-r101", "maskrcnn-tiny")
    assert [get_default_weights(name, None) for name in preset_names] == ["coco", "imagenet", "none"]
    assert get_default_weights("maskrcnn-r50", "resnet34") == "imagenet"
    with pytest.raises(ConfigError, match=r"maskrcnn-r18 has no published COCO weights.*maskrcnn-r50"):
        create_model("maskrcnn-r18", 1, weights="coco")


def test_a_preset_downloads_once_prints_the_terms_and_initializes_new_networks(server, cache_directory, capsys):
    model, network = tercel.load(PRESET_NAME), create_model(PRESET_NAME, ["emu", "dog"])
    assert server.requested_paths == ["/ppyoloe_plus_crn_s_80e_coco.pdparams"]
    assert [path.name for path in cache_directory.iterdir()] == [server.requested_paths[0][1:]]
    assert "Apache-2.0" in capsys.readouterr().err
    assert_close(network.heads[0].logits.weight[1], model.network.heads[0].logits.weight[model.classes.index("dog")])


def test_the_hash_is_checked_on_download_and_in_the_cache(server, cache_directory, monkeypatch):
    server.content = b"weights"
    with pytest.raises(ResourceError, match="SHA-256 does not start with bf2d0c1e"):
        fetch_weights("maskrcnn-r50")
    assert not any(cache_directory.iterdir())
    matching_weights = replace(RCNN_WEIGHTS["maskrcnn-r50"], sha256=hashlib.sha256(b"weights").hexdigest()[:8])
    monkeypatch.setitem(RCNN_WEIGHTS, "maskrcnn-r50", matching_weights)
    path = fetch_weights("maskrcnn-r50")
    assert path.read_bytes() == b"weights"
    path.write_bytes(b"weigh")
    with pytest.raises(CheckpointError, match="is corrupt"):
        fetch_weights("maskrcnn-r50")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ({"missing_byte_count": 9}, "connection closed"),
        ({"missing_byte_count": 1 << 40}, "exceeds the limit"),
        ({"content": b"<html>Log in to use this network</html>"}, "not a complete weights file"),
        ({"content": b"", "status": 404}, "Not Found"),
    ],
)
def test_a_failed_download_leaves_no_files(failure, message, server, cache_directory):
    vars(server).update(failure)
    with pytest.raises(ResourceError, match=message):
        fetch_weights(PRESET_NAME)
    assert not any(cache_directory.iterdir())


def test_download_sets_the_user_agent_and_respects_the_umask(server, tmp_path):
    path = fetch_weights(PRESET_NAME)
    assert server.user_agent == f"tercel/{tercel.__version__}"
    (tmp_path / "reference").touch()
    assert path.read_bytes() == server.content and path.stat().st_mode == (tmp_path / "reference").stat().st_mode


@pytest.mark.parametrize("has_system_bundle", [True, False])
def test_certificate_verification_falls_back_from_the_system_bundle_to_certifi(has_system_bundle, monkeypatch):
    def reject_request(url, verify, **_):
        assert verify == (__file__ if has_system_bundle else True)
        raise requests.exceptions.SSLError("unknown issuer")

    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", __file__ if has_system_bundle else os.devnull)
    monkeypatch.setattr(requests, "get", reject_request)
    with pytest.raises(ResourceError, match=r"unknown issuer.*REQUESTS_CA_BUNDLE"):
        fetch_weights(PRESET_NAME)


def test_offline_error_includes_the_file_name_and_the_alternatives(cache_directory, scenes, tmp_path):
    with pytest.raises(ResourceError) as error:
        tercel.train(scenes, model="maskrcnn-r50", out=tmp_path / "run")
    for phrase in ("maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth", str(cache_directory), "--weights imagenet"):
        assert phrase in str(error.value)
    assert not (tmp_path / "run").exists()


def test_a_run_from_coco_weights_uses_the_torchvision_config(server, scenes, tmp_path, monkeypatch):
    server.content = save_checkpoint(
        build_torchvision_rcnn(masks=False).state_dict(), tmp_path / "small.pth"
    ).read_bytes()
    monkeypatch.setitem(RCNN_WEIGHTS, "fasterrcnn-r18", replace(RCNN_WEIGHTS["fasterrcnn-r50"], sha256=""))
    settings = {"image_size": 64, "epochs": 1, "val": False, "architecture": {"fpn_width": 32, "box_width": 64}}
    config = tercel.load(
        tercel.train(scenes, model="fasterrcnn-r18", out=tmp_path / "run", **settings)
    ).spec.architecture
    assert config.round_anchors and not config.aligned


def test_a_run_from_coco_resumes_without_the_file_or_the_network(server, cache_directory, scenes, tmp_path):
    class InterruptCallback(tercel.Callback):
        def on_epoch_end(self, status):
            if (tmp_path / "run/resume.pt").exists():
                raise InterruptedError

    settings = {"model": PRESET_NAME, "image_size": 64, "epochs": 3, "batch_size": 8, "val": False, "precision": "fp32"}
    with pytest.raises(InterruptedError):
        tercel.train(scenes, out=tmp_path / "run", callbacks=[InterruptCallback()], **settings)
    next(cache_directory.iterdir()).unlink()
    network = tercel.load(tercel.train(resume=tmp_path / "run")).network
    assert len(server.requested_paths) == 1
    assert all(torch.isfinite(value).all() for value in network.state_dict().values())
