"""Write small TFLite models with LiteRT's own schema, and judge their conversion by LiteRT."""

import flatbuffers
import numpy as np
import pytest

import graphopt

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")


def options(name, /, **fields):
    """`options("Conv2D", strideW=1)` is a Conv2DOptions table."""
    table = getattr(schema, f"{name}OptionsT")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


class Graph:
    """Tensors are numbers. An op's input may also be an array, which becomes a constant, or None."""

    def __init__(self, parent=None):
        self.model = parent.model if parent else schema.ModelT()
        if not parent:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.operatorCodes, self.model.subgraphs = [], []
        self.table, self.number = schema.SubGraphT(), len(self.model.subgraphs)
        self.table.tensors, self.table.inputs, self.table.outputs, self.table.operators = [], [], [], []
        self.model.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype="float32", name=None, scale=None, zero=0, axis=0, **fields):
        tensor = schema.TensorT()
        tensor.name = name or f"t{self.number}_{len(self.table.tensors)}"
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        tensor.shape = [max(size, 1) if size else 0 for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if scale is not None:
            tensor.quantization = grid = schema.QuantizationParametersT()
            grid.scale, grid.quantizedDimension = np.ravel(scale).tolist(), axis
            grid.zeroPoint = np.broadcast_to(zero, len(grid.scale)).tolist()
        vars(tensor).update(fields)
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def input(self, shape, dtype="float32", **details):
        self.table.inputs.append(self.tensor(shape, dtype, **details))
        return self.table.inputs[-1]

    def buffer(self, data):
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(data, np.uint8)
        return len(self.model.buffers) - 1

    def constant(self, values, dtype=None, **details):
        """Python's numbers and float64 become int32 and float32."""
        array = np.asarray(values, dtype)
        if dtype is None and (array.dtype == np.float64 or not hasattr(values, "dtype")):
            array = array.astype({"f": np.float32, "i": np.int32, "b": bool}[array.dtype.kind])
        return self.tensor(array.shape, array.dtype, buffer=self.buffer(array.tobytes()), **details)

    def op(self, kind, inputs, table=None, *, outputs=None, custom=None, version=1, **details):
        """Returns its output, made of `details`; or `outputs`, if those tensors are given. LiteRT infers shapes."""
        code, op = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), version
        code.customCode = kind if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        op.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        op.inputs = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        op.outputs = [self.tensor(**details)] if outputs is None else list(outputs)
        name = type(table).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, name):
            op.builtinOptionsType, op.builtinOptions = getattr(schema.BuiltinOptions, name), table
        elif table is not None:
            op.builtinOptions2Type, op.builtinOptions2 = getattr(schema.BuiltinOptions2, name), table
        op.customOptions = None if custom is None else list(custom)
        self.table.operators.append(op)
        return op.outputs[0] if outputs is None else op.outputs

    def returns(self, *outputs):
        """Set the outputs. Returns the bytes of the whole model."""
        self.table.outputs = list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def interpreter_of(model, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    """`kernels` may also be AUTO, for XNNPACK, or BUILTIN_REF."""
    return litert.Interpreter(model_content=model, experimental_op_resolver_type=litert.OpResolverType[kernels])


def random_inputs(model, seed=0):
    """By tensor name. A dynamic dimension is 3."""
    rng, inputs = np.random.default_rng(seed), {}
    for port in interpreter_of(model).get_input_details():
        shape, dtype = [3 if size < 0 else size for size in port["shape_signature"]], np.dtype(port["dtype"])
        values = (
            rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2 if dtype.kind == "b" else 5, shape)
        )
        inputs[port["name"]] = np.asarray(values, dtype)
    return inputs


def run_litert(model, inputs, **how):
    interpreter = interpreter_of(model, **how)
    ports = {port["name"]: port["index"] for port in interpreter.get_input_details()}
    for name, values in inputs.items():
        interpreter.resize_tensor_input(ports[name], values.shape)
    interpreter.allocate_tensors()
    for name, values in inputs.items():
        interpreter.set_tensor(ports[name], values)
    interpreter.invoke()
    return {port["name"]: interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()}


def assert_converts(model, folder, inputs=None, *, tolerance=1e-4, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", **how):
    """MNN must give what LiteRT gives. Returns the path of the result."""
    inputs, path = random_inputs(model) if inputs is None else inputs, folder / "model.mnn"
    expected = run_litert(model, inputs, kernels=kernels)
    path.unlink(missing_ok=True)
    graphopt.convert(model, path, **how)
    actual = graphopt.run(path, inputs)
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        np.testing.assert_allclose(actual[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
    return path
