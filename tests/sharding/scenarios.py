"""Four kinds of parallelism on four devices, for Murni or JAX. Each gives a function and its arguments."""

import numpy as np

ALL = ["data_parallel", "tensor_parallel", "heat", "fully_sharded"]
HEAT_STEPS = 10


def _put(api, spec, *shape):
    mesh = api.sharding.Mesh(np.array(api.devices()[:4]), ("x",))
    data = np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0] ** 0.5
    return api.device_put(data, api.sharding.NamedSharding(mesh, api.sharding.PartitionSpec(*spec)))


def _training(api, spec, batch):
    def loss(layers, x, y):
        for w, b in layers:
            x = api.numpy.tanh(x @ w + b)
        return ((x - y) ** 2).mean()

    def step(layers, m, v, x, y):
        value, gradients = api.value_and_grad(loss)(layers, x, y)
        m = api.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, gradients)
        v = api.tree.map(lambda v, g: 0.99 * v * v + 0.01 * g * g, v, gradients)
        return value, api.tree.map(lambda p, m, v: p - 1e-3 * m / (v**0.5 + 0.1), layers, m, v), m, v

    state = [[(_put(api, spec, 256, 256), _put(api, spec, 256)) for _ in range(12)] for _ in range(3)]
    return step, (*state, _put(api, ["x"], batch, 256), _put(api, ["x"], batch, 256))


def data_parallel(api):
    return _training(api, [], 32)


def fully_sharded(api):
    return _training(api, ["x"], 256)


def tensor_parallel(api):
    def mlp(x, up, bias, down):
        return api.nn.gelu(x @ up + bias) @ down + x

    return mlp, (
        _put(api, [], 32, 64),
        _put(api, [None, "x"], 64, 256),
        _put(api, ["x"], 256),
        _put(api, ["x"], 256, 64),
    )


def heat(api):
    def relax(_, u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(0.6 * u[1:-1, 1:-1] + 0.1 * around)

    return (lambda u: api.lax.fori_loop(0, HEAT_STEPS, relax, u)), (_put(api, ["x"], 256, 256),)
