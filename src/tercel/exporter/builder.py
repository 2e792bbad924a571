"""A builder of ONNX graphs with named outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT32, INT64, UINT8 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8


class GraphBuilder:
    """`op.Add(x, 1)` appends that ONNX operator and returns its output's name. Numbers and lists become constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        def add_node(*inputs: Any, **attributes: Any) -> str:
            input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
            output_name = f"{op_type}.{len(self.nodes)}"
            self.nodes.append(helper.make_node(op_type, input_names, [output_name], output_name, **attributes))
            return output_name

        return add_node

    def add_constant(self, value: Any) -> str:
        """Append `value` as a float32 or int64 constant."""
        array = np.array(value)
        return self.Constant(value=numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8")))

    def rename_value(self, old_name: str, new_name: str) -> None:
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [new_name if name == old_name else name for name in names]

    def add_output(self, name: str, value: str, element_type: int, shape: Sequence[int | str]) -> None:
        """Declare `value` as the graph output `name`. `shape` excludes the batch axis."""
        self.rename_value(value, name)
        self.outputs.append(helper.make_tensor_value_info(name, element_type, ["batch", *shape]))

    def add_instance_output(self, name: str, value: str, valid_mask: str, value_info: onnx.ValueInfoProto) -> None:
        """Declare (B, N, ...) `value` as an output with the type of `value_info`, zero where `valid_mask` is false."""
        element_type, dimensions = value_info.type.tensor_type.elem_type, value_info.type.tensor_type.shape.dim
        shape = [dimensions[1].dim_value or "slots", *(axis.dim_value or axis.dim_param for axis in dimensions[2:])]
        valid_mask = self.Reshape(valid_mask, [0, 0] + [1] * (len(shape) - 1))
        if element_type == TensorProto.BOOL:  # ONNX Runtime has no boolean Where
            return self.add_output(name, self.And(valid_mask, value), element_type, shape)
        return self.add_output(name, self.Where(valid_mask, value, self.Cast(0, to=element_type)), element_type, shape)

    def add_count_output(self, valid_mask: str) -> None:
        """Declare the output `count`: the number of true entries in each row of (B, N) `valid_mask`."""
        self.add_output("count", self.ReduceSum(self.Cast(valid_mask, to=INT64), [1], keepdims=0), INT64, [])
