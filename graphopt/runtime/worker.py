"""The child process that holds a model. `process.Runtime` is the other end.

This file's text is sent to a Python that may be on another machine, so it imports nothing of graphopt's, and keeps to
what Python 3.7 can run. Each message, either way, is a line of JSON followed by the raw bytes that it announces.
"""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import platform
import select
import shutil
import signal
import struct
import sys
import tempfile
from contextlib import suppress
from typing import IO, Any, Callable  # noqa: UP035

GREETING = b"graphopt worker\n"
CHUNK = 1 << 20


def send(stream: IO[bytes], message: dict[str, Any], arrays: dict[str, Any] | None = None) -> None:
    listed = [[name, array.dtype.str, array.shape] for name, array in (arrays or {}).items()]
    stream.write(json.dumps({**message, "arrays": listed}).encode() + b"\n")
    for array in (arrays or {}).values():
        stream.write(array.ravel().view("u1").data)
    stream.flush()


def receive(stream: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Raises EOFError if the other end is gone, and ValueError or TypeError if it makes no sense."""
    import numpy as np

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message, arrays = dict(json.loads(line)), {}
    for name, dtype, shape in message.pop("arrays", ()):
        if np.dtype(dtype).kind not in "biuf":
            raise ValueError("not an array of numbers")
        array = arrays[name] = np.empty(shape, dtype)
        if stream.readinto(array.reshape(-1).view("u1")) != array.nbytes:
            raise EOFError
    return message, arrays


class ModuleEngine:
    """MNN's Module API, which takes every kind of model."""

    def __init__(self, job: dict[str, Any], **options: object) -> None:
        import MNN

        self._expr, self._inputs, self._outputs = MNN.expr, job["inputs"], job["outputs"]
        self._manager = MNN.nn.create_runtime_manager((job["config"],))
        if job["weights"]:
            self._manager.set_external(job["weights"])
        self._module = MNN.nn.load_module_from_file(
            job["model"], list(self._inputs), self._outputs, runtime_manager=self._manager, **options
        )
        self.layouts: dict[str, str] = {}

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        results = self._module.forward([self._variable(inputs[name], layout) for name, layout in self._inputs.items()])
        if not results or len(results) != len(self._outputs):
            raise RuntimeError("it gave no outputs")
        return {name: self._array(name, results[at]) for at, name in enumerate(self._outputs)}

    def _variable(self, array: Any, layout: str) -> Any:
        expr = self._expr
        if array.dtype.name == "int8":  # which the Python package cannot write
            return expr.cast(self._variable(array.astype("int32"), layout), expr.int8)
        dtype = {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8}[array.dtype.name]
        variable = expr.placeholder(list(array.shape), expr.NHWC if layout == "NHWC" else expr.NCHW, dtype)
        if array.size:
            variable.write(array)
        return expr.convert(variable, expr.NC4HW4) if layout == "NC4HW4" else variable

    def _array(self, name: str, variable: Any) -> Any:
        import numpy as np

        expr = self._expr
        self.layouts[name] = next(n for n in ("NCHW", "NHWC", "NC4HW4") if variable.data_format == getattr(expr, n))
        if variable.data_format == expr.NC4HW4:
            variable = expr.convert(variable, expr.NCHW)
        if 0 in variable.shape:
            return np.zeros(variable.shape, np.float32 if variable.dtype == expr.float else np.int32)
        return np.array(variable.read()).reshape(variable.shape)


class SessionEngine:
    """MNN's Interpreter API, which takes no control flow."""

    def __init__(self, job: dict[str, Any]) -> None:
        import MNN

        self._mnn, self._job, self._interpreter = MNN, job, MNN.Interpreter(job["model"])
        if job["weights"] and job["weights"] != job["model"] + ".weight":
            self._interpreter.setExternalFile(job["weights"])
        self._session = self._interpreter.createSession(job["config"])
        self._types = {"float32": MNN.Halide_Type_Float, "int32": MNN.Halide_Type_Int, "uint8": MNN.Halide_Type_Uint8}
        self.layouts: dict[str, str] = {}

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self._feed(inputs)
        self._check(self._interpreter.runSession(self._session))
        outputs = self._job["outputs"]
        return {name: self._read(self._interpreter.getSessionOutput(self._session, name)) for name in outputs}

    def _check(self, code: int) -> None:
        if code:
            raise RuntimeError(f"runSession returned {code}")

    def _feed(self, inputs: dict[str, Any]) -> None:
        tensors = {name: self._interpreter.getSessionInput(self._session, name) for name in self._job["inputs"]}
        for name, tensor in tensors.items():
            self._interpreter.resizeTensor(tensor, inputs[name].shape)
        self._interpreter.resizeSession(self._session)
        for name, tensor in tensors.items():
            tensor.copyFrom(self._on_the_host(tensor, inputs[name]))

    def _on_the_host(self, device: Any, array: Any) -> Any:
        mnn, order = self._mnn, device.getDimensionType()
        order = mnn.Tensor_DimensionType_Caffe if order == mnn.Tensor_DimensionType_Caffe_C4 else order
        return mnn.Tensor(array.shape, self._types[array.dtype.name], array, order)

    def _read(self, tensor: Any) -> Any:
        import numpy as np

        dtype = next(name for name, code in self._types.items() if code == tensor.getDataType())
        copy = self._on_the_host(tensor, np.zeros(tensor.getShape(), dtype))
        tensor.copyToHostTensor(copy)
        return np.array(copy.getNumpyData())


class LlmEngine:
    """MNN's engine for language models. Its one input is a request in JSON, which names one of its methods."""

    IS_EMBEDDING = False

    def __init__(self, job: dict[str, Any], **changes: object) -> None:
        import MNN.llm

        config = job["config"]
        settings = {
            "llm_model": job["model"],
            "llm_weight": job["weights"],
            "backend_type": {0: "cpu", 1: "metal", 2: "cuda", 3: "opencl", 7: "vulkan"}[config["backend"]],
            "thread_num": config["numThread"],
            "precision": ("normal", "high", "low")[config["precision"]],
            "memory": "low" if config["memory"] else "high",
            "use_mmap": False,
            "all_logits": True,
        }
        self._llm = MNN.llm.create(os.path.join(".", job["settings"]), self.IS_EMBEDDING)
        self._llm.set_config({**settings, **changes})
        self._has_failed = self._llm._c_obj.load() is False  # its tokenizer may still serve
        self.layouts: dict[str, str] = {}

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        import numpy as np

        request = json.loads(inputs["request"].tobytes())
        return {"result": np.asarray(getattr(self, request.pop("verb"))(**request))}

    def render(self, messages: list[dict[str, str]]) -> Any:
        return bytearray(self._llm.apply_chat_template(messages).encode())

    def encode(self, text: str) -> Any:
        return self._llm.tokenizer_encode(text)

    def forward(self, ids: list[int], resets: bool) -> Any:
        import numpy as np

        if resets:
            self._llm.reset()
        logits = self._llm.forward(ids)
        if len(logits.shape or ()) < 2:
            raise RuntimeError("it gave no logits; try `graphopt check`")
        return np.array(logits.read()).reshape(-1, logits.shape[-1])

    def write(self, ids: list[int], length: int, seed: int) -> Any:
        """By sampling from the model's own distribution. The engine's sampler takes no seed."""
        import numpy as np

        random, stops = np.random.default_rng(seed), self._stops()
        scores = self.forward(ids, resets=True)[-1]
        while len(ids) < length:
            weights = np.cumsum(np.exp(scores - scores.max()), dtype=np.float64)
            if not np.isfinite(weights[-1]):
                raise RuntimeError("it gave NaN")
            ids.append(int(np.searchsorted(weights, random.random() * weights[-1])))
            if ids[-1] in stops:
                break
            scores = self.forward(ids[-1:], resets=False)[-1]
        return ids

    def _stops(self) -> set[int]:
        """They are in the tokenizer's first lines, after its special ids."""
        with open(json.loads(self._llm._c_obj.dump_config()).get("tokenizer_file", "tokenizer.txt"), "rb") as file:
            _, (special, stop, _), ids = (list(map(int, file.readline().split())) for _ in range(3))
        return set(ids[special : special + stop])


class ChatEngine(LlmEngine):
    """Writes replies with the engine's own sampler, a token for each request. The first request must be `open`."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self.layouts = job, {}

    def open(self, changes: dict[str, Any]) -> bool:
        """The sampler is made as the model is loaded, so the settings come first."""
        super().__init__(self._job, all_logits=False, **changes)
        self._stop_ids = self._stops()
        # Python lacks C++'s `generate(count)`, which goes on with a reply. But an engine that reads its input in
        # chunks runs nothing for an empty input, and then samples from the logits that it has.
        if not json.loads(self._llm._c_obj.dump_config()).get("chunk"):
            self._llm.set_config({"chunk": 1 << 30})
        return True

    def begin(self, ids: list[int]) -> bool:
        self._llm.reset()
        self._llm.generate_init()
        self._unread, self._written = ids, 0
        return True

    def step(self) -> Any:
        """A byte that says whether the reply is over, and then its next bytes, which may end inside a character."""
        tokens = self._llm._c_obj.generate(self._unread, 1)[self._written :]
        if not tokens:
            raise RuntimeError("it gave no token; try `graphopt check`")
        self._unread, self._written = [], self._written + len(tokens)
        text = b"".join(self._bytes_of(token) for token in tokens if token not in self._stop_ids)
        return bytearray([tokens[-1] in self._stop_ids]) + text

    def _bytes_of(self, token: int) -> bytes:
        try:
            return bytes(self._llm.tokenizer_decode(token), "utf-8")
        except UnicodeDecodeError as error:
            return error.object


class OnnxEngine:
    def __init__(self, job: dict[str, Any]) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # only fatal messages
        # Its rewrites approximate some ops, and a reference should not.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # which trusts the shapes that exporters declare, and some are wrong

        def session(model: str | bytes) -> Any:
            return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

        self._outputs = job["outputs"]
        self._session = session(job["model"])
        inner = set(self._outputs) - {output.name for output in self._session.get_outputs()}
        if inner:
            import onnx

            del self._session
            model = onnx.load(job["model"], format="protobuf", load_external_data=False)
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.getcwd())
            self._session = session(model.SerializeToString())
        self.layouts = dict.fromkeys(self._outputs, "NCHW")

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        import numpy as np

        feed = {}
        for port in self._session.get_inputs():
            kind = port.type[len("tensor(") : -1]
            feed[port.name] = inputs[port.name].astype({"float": "float32", "double": "float64"}.get(kind, kind))
        results = self._session.run(self._outputs, feed)
        return {name: np.asarray(results[at]) for at, name in enumerate(self._outputs)}


class TfliteEngine:
    """LiteRT. Quantized tensors come and go in real units, except that a uint8 input takes bytes."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._numbers, self._positions, self._outputs = job["tensor_numbers"], job["input_positions"], job["outputs"]
        self._calls, self._detections = job.get("calls", 1), job["detections"]
        with open(job["model"], "rb") as file:
            self._model = self._giving(file.read(), sorted({self._numbers[name] for name in self._outputs}))
        self._open()  # so that a bad file fails now
        self.layouts = dict.fromkeys(self._outputs, "NCHW")

    def _open(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(model_content=self._model, num_threads=1)

    @staticmethod
    def _giving(model: bytes, outputs: list[int]) -> bytes:
        """With these as the outputs of its main graph. The new list goes at the end, so that nothing else moves."""
        from ai_edge_litert.schema_py_generated import Model

        graph = Model.GetRootAs(model).Subgraphs(0)
        if set(outputs) <= {graph.Outputs(at) for at in range(graph.OutputsLength())}:
            return model
        patched, field = bytearray(model + bytes(-len(model) % 4)), graph._tab.Pos + graph._tab.Offset(8)
        struct.pack_into("<I", patched, field, len(patched) - field)
        return bytes(patched + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        import numpy as np

        interpreter = self._open()  # a new one, so that no state is left from the run before
        ports = {port["index"]: port for port in interpreter.get_input_details()}
        fed = {list(ports)[self._positions[name]]: array for name, array in inputs.items()}
        for number, array in fed.items():
            if list(array.shape) != list(ports[number]["shape"]):
                interpreter.resize_tensor_input(number, array.shape)
        interpreter.allocate_tensors()
        for number, port in ports.items():
            (scale, zero), dtype = port["quantization"], np.dtype(port["dtype"])
            array = fed.get(number, np.zeros(port["shape"]))  # the outputs do not need one that is not fed
            if scale and dtype.kind in "iu" and array.dtype.kind == "f":
                array = np.clip(np.rint(array / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
            interpreter.set_tensor(number, np.asarray(array, dtype))
        for _ in range(self._calls):
            interpreter.invoke()
        results = {}
        for port in interpreter.get_output_details():
            (scale, zero), array = port["quantization"], np.asarray(interpreter.get_tensor(port["index"]))
            is_quantized = scale and array.dtype.kind in "iu"
            results[port["index"]] = (array.astype(np.float32) - zero) * np.float32(scale) if is_quantized else array
        for *lists, count in self._detections:
            for number in results.keys() & lists if count in results else ():
                results[number][:, int(results[count][0]) :] = 0  # LiteRT leaves whatever was in that memory
        return {name: np.asarray(results[self._numbers[name]]) for name in self._outputs}


ENGINES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "module": ModuleEngine,
    "session": SessionEngine,
    "llm": LlmEngine,
    "chat": ChatEngine,
    "onnx": OnnxEngine,
    "tflite": TfliteEngine,
}


class Worker:
    """A method for each request."""

    def __init__(self, folder_name: str) -> None:
        self._folder_name = folder_name
        self._engine: Any = None

    @property
    def _folder(self) -> str:
        return os.path.join(tempfile.gettempdir(), self._folder_name)

    def describe(self, config: dict[str, int]) -> dict[str, Any]:
        import MNN

        _, (has_backend,) = MNN.Interpreter.createRuntime((config,))
        return {"version": MNN.version(), "machine": platform.machine(), "has_backend": has_backend}

    def store(self, name: str, size: int) -> None:
        """The file's bytes follow the request, and are all read even if they cannot be kept."""
        chunks = (sys.stdin.buffer.read(min(CHUNK, size - at)) for at in range(0, size, CHUNK))
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            path = os.path.join(self._folder, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.writelines(chunks)
        finally:
            for _ in chunks:
                pass

    def load(self, engine: str, folder: str | None, **job: Any) -> None:
        self._engine = None  # free the old model before the new one is read
        # A relative `externalPath` starts here. And on Windows, MNN cannot open a path in another script.
        os.chdir(folder or self._folder)
        self._engine = ENGINES[engine](job)

    def clean(self) -> None:
        self._engine = None
        with suppress(OSError):
            os.chdir(os.path.dirname(self._folder))  # Windows does not remove a folder that we are in
            shutil.rmtree(self._folder)

    def answer(self, request: dict[str, Any], arrays: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        verb = request.pop("verb")
        if verb == "run":
            outputs = self._engine.run(arrays)
            return {"layouts": self._engine.layouts}, outputs
        return getattr(self, verb)(**request) or {}, {}


def end_when_cut_off(worker: Worker) -> None:
    """On another machine the parent cannot kill us. MNN holds the interpreter lock, so it takes a process to watch."""
    if sys.platform == "win32":
        return
    (has_ended, is_alive), served = os.pipe(), os.getpid()
    if os.fork():
        os.close(has_ended)
        return
    try:
        for descriptor in (is_alive, 1, 2):
            os.close(descriptor)
        pipes = select.poll()
        pipes.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        pipes.register(has_ended, select.POLLIN)
        if has_ended not in dict(pipes.poll()):
            os.kill(served, signal.SIGKILL)
            worker.clean()
    finally:
        os._exit(0)


def serve(folder_name: str, is_wrapped: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    worker = Worker(folder_name)
    if is_wrapped:
        end_when_cut_off(worker)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MNN prints as it likes
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy only carries arrays here, and its idle threads would spin
    import numpy  # noqa: F401 (without it, fail before the greeting)

    answers.write(GREETING)
    answers.flush()
    try:
        while True:
            request, arrays = receive(sys.stdin.buffer)
            # This watchdog needs no interpreter lock, so it also ends a loop inside the runtime.
            faulthandler.dump_traceback_later(request.pop("timeout"), exit=True)
            try:
                reply = worker.answer(request, arrays)
            except Exception as error:
                reply = {"failure": str(error) or type(error).__name__}, {}
            faulthandler.cancel_dump_traceback_later()
            with suppress(OSError, AttributeError):  # MNN explains its failures with printf
                ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
            send(answers, *reply)
    except (EOFError, BrokenPipeError):
        worker.clean()
