"""Layer normalization and batch normalization."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along
from graphopt.graph.ops.compute import layer_norm, packed
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.storage.payload import Zeros


def normalized(
    x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, axis: int = -1, is_rms: bool = False
) -> Tensor:
    axes = list(range(axis if axis < 0 else x.axis(axis) - x.rank, 0))
    main = t.LayerNorm(axis=axes, epsilon=epsilon, useRMSNorm=is_rms)
    # The op's own scale and bias do not broadcast.
    if x.shape and all(part.is_constant and part.shape == x.shape[axes[0] :] for part in (gamma, beta or gamma)):
        main.gamma, main.beta = gamma.payload, beta.payload if beta else Zeros(gamma.payload.nbytes)
        return layer_norm(x, main)
    scaled = layer_norm(x, main) * gamma
    return scaled + beta if beta else scaled


def scale_channels(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    if x.rank == 4 and offset.is_constant:
        main = t.Scale(channels=offset.fixed_dims()[0], scaleData=scale.payload, biasData=offset.payload)
        return packed(OpType.Scale, [x], main)
    return x * along(scale, 1, x.rank) + along(offset, 1, x.rank)
