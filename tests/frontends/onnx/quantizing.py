"""Models made by onnxruntime's own quantizer."""

import logging
from functools import partial

import onnx
from onnxruntime import quantization as q

logging.getLogger().addFilter(lambda record: record.levelno >= logging.ERROR)  # it advises through the root logger
_SIGNED, _UNSIGNED = q.QuantType.QInt8, q.QuantType.QUInt8


class _Reader(q.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def _static(source, path, samples, **options):
    q.quantize_static(onnx.load(source), path, _Reader(samples), **options)


def _dynamic(source, path, samples, **options):
    q.quantize_dynamic(onnx.load(source), path, **options)


def _four_bits(source, path, samples, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


_operators = partial(_static, quant_format=q.QuantFormat.QOperator, activation_type=_UNSIGNED)
STATIC = {
    "pairs": _static,
    "pairs per channel": partial(_static, per_channel=True),
    "unsigned pairs": partial(_static, activation_type=_UNSIGNED, weight_type=_UNSIGNED),
    "symmetric pairs": partial(_static, extra_options={"ActivationSymmetric": True}),
    "pairs on float weights": partial(_static, per_channel=True, extra_options={"AddQDQPairToWeight": True}),
    # On x86, onnxruntime's own kernels saturate unless signed weights are narrowed.
    "operators per channel": partial(_operators, per_channel=True, reduce_range=True),
    "unsigned operators": partial(_operators, weight_type=_UNSIGNED),
}
WEIGHTS_ONLY = {
    "dynamic": partial(_dynamic, weight_type=_UNSIGNED),
    "dynamic per channel": partial(_dynamic, per_channel=True, reduce_range=True),
    "four bits": _four_bits,
    "four symmetric bits": partial(_four_bits, is_symmetric=True, accuracy_level=4),
    "four bits as pairs": partial(_four_bits, quant_format=q.QuantFormat.QDQ),
}
