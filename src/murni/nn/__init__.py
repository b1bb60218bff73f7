"""Neural networks: modules, layers written for one example, activations and initialisers."""

from murni.nn import _printing, functions, initializers
from murni.nn._attention import KVCache, MultiheadAttention, RotaryPositionalEmbedding
from murni.nn._capture import capture
from murni.nn._compose import Identity, Lambda, Sequential, Stack
from murni.nn._conv import (
    Conv,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from murni.nn._dropout import Dropout
from murni.nn._editing import (
    freeze,
    inference_mode,
    modify,
    parameter_count,
    parameters,
    replace,
    select,
    tie,
    unfreeze,
    untie,
)
from murni.nn._linear import MLP, Embedding, Linear
from murni.nn._lora import LowRank, lora
from murni.nn._matrices import merge
from murni.nn._module import ComputedWeight, Module, buffer
from murni.nn._norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from murni.nn._pool import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from murni.nn._quantize import Quantized, quantize
from murni.nn._recurrent import GRU, LSTM, GRUCell, LSTMCell
from murni.nn._state import State, StatefulLayer, init_state
from murni.nn.functions import *  # noqa: F403

_printing.install()

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "ComputedWeight",
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "GroupNorm",
    "Identity",
    "KVCache",
    "LSTMCell",
    "Lambda",
    "LayerNorm",
    "Linear",
    "LowRank",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "MultiheadAttention",
    "Quantized",
    "RMSNorm",
    "RotaryPositionalEmbedding",
    "Sequential",
    "Stack",
    "State",
    "StatefulLayer",
    "buffer",
    "capture",
    "freeze",
    "inference_mode",
    "init_state",
    "initializers",
    "lora",
    "merge",
    "modify",
    "parameter_count",
    "parameters",
    "quantize",
    "replace",
    "select",
    "tie",
    "unfreeze",
    "untie",
]
__all__ += functions.__all__
