"""Each private torch API against its public equivalent, and a check that no other module uses one."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tercel
from tercel.runtime import torch_internals

GEOMETRY = (2, 1), (3, 2), (1, 2)
"""The stride, padding and dilation. They all differ, so that a wrong argument order fails."""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
PRIVATE_TORCH_PATH = re.compile(r"(torch|F|nn)(\.\w+)*\._(?!_)|torch\.ops\.(?!tercel\b)\w")
PRIVATE_TORCH_ATTRIBUTES = {"found_inf"} | {
    name
    for value in (nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), torch.zeros(0))
    for name in dir(value)
    if re.match("_[^_]", name)
}


def test_native_bf16_detection_implies_a_working_bf16_convolution():
    has_native_bf16 = torch_internals.has_native_cpu_bf16()
    assert isinstance(has_native_bf16, bool)
    if has_native_bf16:
        assert torch.backends.cpu.get_cpu_capability() != "DEFAULT"
        assert nn.Conv2d(4, 4, 3).bfloat16()(torch.ones(1, 4, 5, 5).bfloat16()).isfinite().all()


def test_conv_with_parameters_keeps_the_padding_mode():
    conv, reference = (nn.Conv2d(4, 6, 3, *GEOMETRY, groups=2, padding_mode="reflect") for _ in range(2))
    x = torch.randn(2, 4, 9, 8)
    assert_close(torch_internals.run_conv_with_parameters(conv, x, reference.weight, reference.bias), reference(x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
@torch.no_grad()
def test_onednn_conv_silu_matches_separate_operators(has_bias):
    conv, x = nn.Conv2d(8, 16, 3, *GEOMETRY, bias=has_bias), torch.randn(2, 8, 9, 8)
    actual = torch_internals.run_onednn_conv_silu(conv, x, torch_internals.pack_onednn_weight(conv))
    assert_close(actual, F.silu(conv(x)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("has_residual", [False, True])
@torch.no_grad()
def test_cudnn_conv_relu_matches_separate_operators(has_residual):
    conv, x = nn.Conv2d(8, 16, 3, *GEOMETRY).cuda(), torch.randn(2, 8, 9, 8).cuda()
    residual = torch.randn_like(conv(x)) if has_residual else None
    actual = torch_internals.run_cudnn_conv_relu(x, conv.weight, conv.bias, residual, GEOMETRY)
    assert_close(actual, (conv(x) + residual if has_residual else conv(x)).relu(), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("needs_grad", [(True, True), (True, False), (False, True)])
def test_conv_gradients_match_autograd(needs_grad):
    x, weight = torch.randn(2, 4, 9, 8, requires_grad=True), torch.randn(6, 4, 3, 3, requires_grad=True)
    grad = torch.randn_like(output := F.conv2d(x, weight, None, *GEOMETRY))
    gradients = torch_internals.compute_conv_gradients(grad, x, weight, GEOMETRY, *needs_grad)
    references = torch.autograd.grad(output, (x, weight), grad)
    for actual, expected, is_needed in zip(gradients, references, needs_grad, strict=True):
        if is_needed:
            assert_close(actual, expected)


def test_relu_gradient_matches_autograd():
    x, grad = torch.tensor([-1.0, 0.0, 2.0], requires_grad=True), torch.randn(3)
    assert_close(torch_internals.compute_relu_gradient(grad, x.relu()), torch.autograd.grad(x.relu(), x, grad)[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.SGD])
def test_skip_flag_controls_a_fused_optimizer_step(optimizer_type, device):
    parameter = nn.Parameter(torch.ones(3, device=device))
    parameter.grad = torch.ones_like(parameter)
    optimizer = optimizer_type([parameter], lr=0.1, fused=True)
    for should_skip in (False, True, False):
        previous_value = parameter.detach().clone()
        torch_internals.set_optimizer_skip_flag(optimizer, torch.tensor(should_skip, device=device))
        optimizer.step()
        assert torch.equal(parameter, previous_value) == should_skip


def test_assume_at_least_resolves_a_data_dependent_branch_in_export():
    class OnesModule(nn.Module):
        def forward(self, count):
            size = count.item()
            torch_internals.assume_at_least(size, 2)
            return torch.ones(size) if size > 1 else torch.zeros(1)

    exported_module = torch.export.export(OnesModule(), (torch.tensor(3),), strict=False).module()
    assert_close(exported_module(torch.tensor(5)), torch.ones(5))


def find_forbidden_names(source, allows_private_torch=False):
    """Return the uses of run-time patching in `source`, and of private torch names unless `allows_private_torch`."""
    names, forbidden_names = [], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
            if node.attr == "__class__" and isinstance(node.ctx, ast.Store):
                forbidden_names.append(names[-1])
    for name in names:
        is_private = PRIVATE_TORCH_PATH.match(name) or name.rpartition(".")[2] in PRIVATE_TORCH_ATTRIBUTES
        if name.startswith("unittest") or (is_private and not allows_private_torch):
            forbidden_names.append(name)
    return forbidden_names


@pytest.mark.parametrize(
    "source",
    [
        "torch._check(True)",
        "torch.ops.aten.relu(x)",
        "from torch._dynamo import reset",
        "conv._conv_forward(x)",
        "module.__class__ = nn.ReLU",
        "from unittest import mock",
    ],
)
def test_source_check_detects_each_forbidden_pattern(source):
    assert find_forbidden_names(source)


def test_other_modules_use_no_private_torch_names_or_runtime_patching():
    violations = {
        str(path): names
        for path in Path(tercel.__file__).parent.rglob("*.py")
        if (names := find_forbidden_names(path.read_text("utf-8"), path.samefile(torch_internals.__file__)))
    }
    assert violations == {}
