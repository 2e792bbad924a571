"""A CPU substitute for CUDA graph capture."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class FakeGraphRecorder:
    """A fake `CudaGraphRecorder`: a capture does not modify tensors, and a replay does not call the function.

    The captured code must have static shapes, so patch `backend.requires_static_shapes` to return True.
    """

    def __init__(self, is_memory_low=False):
        self.capture_count, self._is_memory_low = 0, is_memory_low

    def warm_up(self, function):
        function()

    def capture(self, function):
        self.capture_count += 1
        with torch.random.fork_rng(devices=[]), _OperatorTrace() as trace:
            function()
        trace.restore_inputs()
        return trace.replay_operators

    def is_memory_low(self):
        return self._is_memory_low

    def synchronize(self):
        pass

    def release(self):
        pass


class _OperatorTrace(TorchDispatchMode):
    """Records each dispatched operator with its arguments and outputs, and keeps their storage allocated."""

    def __init__(self):
        super().__init__()
        self._calls, self._snapshots = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} reads a tensor during capture"
        if torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in _get_tensors(inputs)):
            if storage.data_ptr() not in self._snapshots:
                self._snapshots[storage.data_ptr()] = storage, storage.clone()
        result = operator(*args, **kwargs or {})
        outputs = [tensor.detach() for tensor in _get_tensors(result)]
        # An operator such as `reshape` is declared a view, but copies if the strides require it.
        if not (operator.is_view and all(_is_alias(output, args[0]) for output in outputs)):
            self._calls.append((operator, inputs, outputs))
        return result

    def restore_inputs(self):
        """Undo the in-place operators of the capture."""
        for storage, snapshot in self._snapshots.values():
            storage.copy_(snapshot)
        self._snapshots.clear()

    @torch.no_grad()
    def replay_operators(self):
        for operator, (args, kwargs), outputs in self._calls:
            for output, value in zip(outputs, _get_tensors(operator(*args, **kwargs)), strict=True):
                assert output.shape == value.shape, f"the output shape of {operator} depends on its input values"
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)


def _is_alias(first_tensor, second_tensor):
    return first_tensor.untyped_storage().data_ptr() == second_tensor.untyped_storage().data_ptr()


def _get_tensors(tree):
    """Return the strided tensors in `tree`. Packed oneDNN weights have no storage, and are constant."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
