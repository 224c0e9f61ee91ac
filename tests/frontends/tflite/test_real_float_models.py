"""Other people's float models, against LiteRT."""

import pytest

import graphopt
from tests.support.places import SHARED, needs_shared

pytest.importorskip("ai_edge_litert")

MEDIAPIPE = ["mp_face_full_sparse", "mp_face_short", "mp_selfie_seg"]
TORCH = ["torch_cnn", "torch_composite", "torch_encoder"]


@needs_shared
@pytest.mark.parametrize("name", ["keras_offset", "lstm_mnist_f32", "tiny_resnet_f32", *MEDIAPIPE, *TORCH])
def test_it_verifies(name, tmp_path):
    model = SHARED / "data" / "tflite" / f"{name}.tflite"
    graphopt.convert(model, tmp_path / "model.mnn")
    assert graphopt.verify(model, tmp_path / "model.mnn", graphopt.Verify(tolerance=1e-3)).ok
