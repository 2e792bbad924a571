"""The layer connectivity of an arbitrary module, read from the autograd graph of one forward pass."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def trace_conv_norm_pairs(root: nn.Module, images: Tensor) -> tuple[list[Tensor], dict[str, str]]:
    """Run `root` on `images`. Return its outputs, and {conv name: name of the norm that is its only consumer}."""
    conv_names: dict[Any, str] = {}
    norm_inputs: dict[str, Any] = {}

    def record_norm_input(norm_name: str, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
        norm_inputs[norm_name] = args[0].grad_fn

    with ExitStack() as stack, torch.enable_grad():
        for name, module in root.named_modules():
            if type(module) is nn.Conv2d:
                hook = module.register_forward_hook(lambda _, __, out, key=name: conv_names.update({out.grad_fn: key}))
                stack.enter_context(hook)
            elif isinstance(module, nn.BatchNorm2d):
                hook = module.register_forward_pre_hook(partial(record_norm_input, name))
                stack.enter_context(hook)
        stack.callback(root.train, root.training)
        outputs = root.eval()(images)
    consumer_counts = _count_consumers(outputs)
    exclusive_inputs = {name: node for name, node in norm_inputs.items() if consumer_counts[node] == 1}
    return outputs, {conv_names[node]: name for name, node in exclusive_inputs.items() if node in conv_names}


def find_input_parameters(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the trainable parameters on which `outputs` depend."""
    return {node.variable for node in _count_consumers(outputs) if hasattr(node, "variable")}


def _count_consumers(outputs: Sequence[Tensor]) -> Counter[Any]:
    """Count the consumers of each node in the autograd graph of `outputs`."""
    counts: Counter[Any] = Counter()
    pending_nodes: list[Any] = [output.grad_fn for output in outputs]
    while pending_nodes:
        if (node := pending_nodes.pop()) is not None:
            counts[node] += 1
            pending_nodes += [source for source, _ in node.next_functions] if counts[node] == 1 else []
    return counts
