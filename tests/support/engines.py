"""More engines for the runtime's worker. This text is run in the worker's own namespace."""

import functools

import numpy as np


class SessionEngine:
    """The Interpreter API."""

    def __init__(self, job):
        import MNN

        self.job, self.layouts = job, {}
        self.interpreter = MNN.Interpreter(job["model"])
        if job["weights"] and job["weights"] != job["model"] + ".weight":
            self.interpreter.setExternalFile(job["weights"])
        self.session = self.interpreter.createSession(job["config"])

    def run(self, inputs):
        import MNN

        types = {"float32": MNN.Halide_Type_Float, "int32": MNN.Halide_Type_Int, "uint8": MNN.Halide_Type_Uint8}

        def host(device, array):
            order = device.getDimensionType()
            order = MNN.Tensor_DimensionType_Caffe if order == MNN.Tensor_DimensionType_Caffe_C4 else order
            return MNN.Tensor(array.shape, types[array.dtype.name], np.ascontiguousarray(array), order)

        tensors = {name: self.interpreter.getSessionInput(self.session, name) for name in self.job["inputs"]}
        for name, tensor in tensors.items():
            self.interpreter.resizeTensor(tensor, inputs[name].shape)
        self.interpreter.resizeSession(self.session)
        for name, tensor in tensors.items():
            tensor.copyFrom(host(tensor, inputs[name]))
        if code := self.interpreter.runSession(self.session):
            raise RuntimeError(f"runSession returned {code}")
        outputs = {}
        for name in self.job["outputs"]:
            tensor = self.interpreter.getSessionOutput(self.session, name)
            dtype = next(name for name, code in types.items() if code == tensor.getDataType())
            copy = host(tensor, np.zeros(tensor.getShape(), dtype))
            tensor.copyToHostTensor(copy)
            outputs[name] = np.array(copy.getNumpyData())
        return outputs


engines = globals()["ENGINES"]
engines.update(session=SessionEngine, rearranged=functools.partial(engines["module"], rearrange=True))
