import numpy as np

from table import bools, case, floats, ints

# The kinks are among the points, but `vmap` moves its second example off them.
POINTS = np.concatenate([floats(9, low=-8, high=8), np.float32([-3, -1, 0, 1, 3, 6, -30, 30])])
ACTIVATIONS = """celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid mish relu
relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus swish tanh"""
SCALED = "glorot_normal glorot_uniform he_normal he_uniform kaiming_normal kaiming_uniform lecun_normal lecun_uniform"
KEY = np.array([1, 2], np.uint32)
QUERY, KEYS, VALUES = floats(2, 3, 4, 5), floats(2, 6, 2, 5), floats(2, 6, 2, 5, seed=1)


def initializer(name, *args, shape=(3, 4, 5), **kwargs):
    def via(function, library, key):
        return function(*args, **kwargs)(key, shape)

    return case(f"nn.initializers.{name}", KEY, via=via)


def block_scaled(function, library, x, y, x_scales, y_scales):
    """JAX runs `scaled_matmul` only on a GPU, so its side states the meaning."""
    if library.__name__ == "jax":
        return (x * x_scales.repeat(4, -1)) @ (y * y_scales.repeat(4, -1)).mT
    return function(x, y, x_scales, y_scales)


CASES = [
    *(case(f"nn.{name}", POINTS) for name in ACTIVATIONS.split()),
    case("nn.relu", ints(5, low=-5)),
    case("nn.gelu", POINTS, approximate=False),
    case("nn.celu", floats(5), floats(5, low=0.5)),
    case("nn.leaky_relu", floats(2, 5), floats(5)),
    case("nn.log1mexp", floats(6, low=0.01, high=5)),
    case("nn.glu", floats(4, 3), axis=0),
    case("nn.softmax", floats(3, 5)),
    case("nn.softmax", floats(2, 3, 4), (0, 2), bools(3, 4) | np.eye(3, 4, dtype=bool)),
    case("nn.log_softmax", floats(3, 5) * 50),
    case("nn.log_softmax", floats(3, 4), 1, bools(3, 4) | np.eye(3, 4, dtype=bool)),
    case("nn.logsumexp", floats(3, 5), 1),
    case("nn.logmeanexp", floats(3, 4), 1, bools(3, 4) | np.eye(3, 4, dtype=bool), keepdims=True),
    case("nn.standardize", floats(3, 5)),
    case("nn.standardize", floats(5, 3), 0, where=np.arange(5)[:, None] > 0, algorithm="stable"),
    case("nn.standardize", floats(3, 5), mean=floats(5), variance=floats(3, 1, low=1)),
    case("nn.one_hot", ints(2, 3, low=-1, high=6), 5),
    case("nn.one_hot", ints(2, 3, high=4), 4, dtype=np.int8, axis=1),
    case("nn.dot_product_attention", QUERY[0], KEYS[0], VALUES[0], is_causal=True),
    case("nn.dot_product_attention", QUERY, KEYS, VALUES, floats(4, 3, 6), bools(2, 1, 3, 6), scale=0.7),
    case(
        "nn.dot_product_attention",
        *(QUERY, KEYS, VALUES),
        query_seq_lengths=np.int32([3, 2]),
        key_value_seq_lengths=np.int32([4, 6]),
        local_window_size=(1, 2),
        return_residual=True,
    ),
    case("nn.scaled_matmul", floats(2, 3, 8), floats(2, 5, 8), floats(2, 3, 2), floats(2, 5, 2), via=block_scaled),
    case("nn.scaled_dot_general", floats(2, 3, 4), floats(2, 5, 4), (((2,), (2,)), ((0,), (0,)))),
    *(initializer(name) for name in f"{SCALED} xavier_normal xavier_uniform normal uniform truncated_normal".split()),
    *(case(f"nn.initializers.{name}", KEY, (2, 3)) for name in ("zeros", "ones")),
    initializer("constant", 1.5),
    initializer("orthogonal", 2.0, column_axis=1),
    initializer("delta_orthogonal", shape=(3, 2, 3, 4)),
    initializer("variance_scaling", 0.5, "fan_out", "normal", (0, 1), 2),
    initializer("variance_scaling", 0.5, "fan_geo_avg", "uniform", batch_axis=0, dtype=np.complex64),
    initializer("variance_scaling", 0.5, "fan_avg", "truncated_normal", dtype=np.complex64),
]
