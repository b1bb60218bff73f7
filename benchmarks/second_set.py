"""Eight programs from other fields, each in the idiom of its field and in JAX's API.

    race.py murni=.venv/bin/python jax=.venv/bin/python --set benchmarks/second_set.py

The format is open_set.py's. `scale` multiplies the work.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from open_set import adam_step, apply_mlp, cross_entropy, dense, mlp, normal


def floats(x):
    return jnp.asarray(np.asarray(x, np.float32))


def integers(x):
    return jnp.asarray(np.asarray(x, np.int32))


def rms_norm(x, gain):
    return gain * x * lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + 1e-5)


def mamba_train(scale=1):
    """Two selective state-space blocks, 128 channels of 16 states, by parallel scan: one Adam step on 2 x 256 tokens."""
    rng, width, inner, states, rank, taps, vocab = np.random.default_rng(20), 64, 128, 16, 4, 4, 256

    def compose(earlier, later):
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    def mixer(p, u):
        x, gate = jnp.split(u @ p["in"], 2, axis=-1)
        x = lax.conv_general_dilated(
            x, p["conv"], (1,), [(taps - 1, 0)], dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=inner
        )
        x = jax.nn.silu(x + p["conv_bias"])
        delta, b, c = jnp.split(x @ p["select"], [rank, rank + states], axis=-1)
        delta = jax.nn.softplus(delta @ p["delta"] + p["delta_bias"])
        decay = jnp.exp(jnp.einsum("bld,dn->bldn", delta, -jnp.exp(p["log_a"])))
        drive = jnp.einsum("bld,bln,bld->bldn", delta, b, x)
        _, h = lax.associative_scan(compose, (decay, drive), axis=1)
        y = jnp.einsum("bldn,bln->bld", h, c) + p["skip"] * x
        return (y * jax.nn.silu(gate)) @ p["out"]

    def loss(p, tokens):
        x = p["embed"][tokens[:, :-1]]
        for block in p["blocks"]:
            x = x + mixer(block, rms_norm(x, block["gain"]))
        return cross_entropy(rms_norm(x, p["gain"]) @ p["embed"].T, tokens[:, 1:])

    def block():
        return {
            "gain": jnp.ones(width),
            "in": normal(rng, width, 2 * inner, scale=width**-0.5),
            "conv": normal(rng, taps, 1, inner, scale=taps**-0.5),
            "conv_bias": jnp.zeros(inner),
            "select": normal(rng, inner, rank + 2 * states, scale=inner**-0.5),
            "delta": normal(rng, rank, inner, scale=rank**-0.5),
            "delta_bias": floats(np.log(np.expm1(10 ** rng.uniform(-3, -1, inner)))),
            "log_a": floats(np.log(np.tile(np.arange(1, states + 1), (inner, 1)))),
            "skip": jnp.ones(inner),
            "out": normal(rng, inner, width, scale=inner**-0.5),
        }

    params = {"embed": normal(rng, vocab, width, scale=0.1), "blocks": [block(), block()], "gain": jnp.ones(width)}
    return adam_step(loss, params, integers(rng.integers(0, vocab, (2, 256 * scale + 1))))


def diffusion_train(scale=1):
    """A three-level U-Net with group norm and attention that predicts noise: one Adam step on 4 images of 32 x 32."""
    rng, timesteps, embedding, groups, heads = np.random.default_rng(21), 1000, 64, 8, 4

    def conv(p, x, stride=1):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, p["w"], (stride, stride), "SAME", dimension_numbers=numbers) + p["b"]

    def group_norm(p, x):
        grouped = x.reshape(*x.shape[:3], groups, -1)
        mean, variance = grouped.mean((1, 2, 4), keepdims=True), grouped.var((1, 2, 4), keepdims=True)
        return ((grouped - mean) / jnp.sqrt(variance + 1e-5)).reshape(x.shape) * p["scale"] + p["bias"]

    def residual(p, x, time):
        h = conv(p["conv1"], jax.nn.swish(group_norm(p["norm1"], x)))
        gain, shift = jnp.split(apply_mlp([p["time"]], jax.nn.swish(time))[:, None, None, :], 2, axis=-1)
        h = conv(p["conv2"], jax.nn.swish(group_norm(p["norm2"], h) * (1 + gain) + shift))
        return h + (conv(p["skip"], x) if "skip" in p else x)

    def attention(p, x):
        n, height, width, channels = x.shape
        qkv = (group_norm(p["norm"], x) @ p["qkv"]).reshape(n, height * width, heads, -1)
        q, k, v = jnp.split(qkv, 3, axis=-1)
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(channels // heads), axis=-1)
        return x + conv(p["out"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))

    def unet(p, x, t):
        angles = t[:, None] * jnp.exp(-np.log(10_000) * jnp.arange(embedding // 2) / (embedding // 2))
        time = apply_mlp(p["time"], jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1), jax.nn.swish)
        h, skips = conv(p["stem"], x), []
        for block, down in p["down"]:
            skips.append(residual(block, h, time))
            h = conv(down, skips[-1], stride=2)
        h = attention(p["attention"], residual(p["middle"], h, time))
        for block in p["up"]:
            h = jax.image.resize(h, (*skips[-1].shape[:3], h.shape[-1]), "nearest")
            h = residual(block, jnp.concatenate([h, skips.pop()], axis=-1), time)
        return conv(p["head"], jax.nn.swish(group_norm(p["norm"], h)))

    def loss(p, images, seed):
        time_key, noise_key = jax.random.split(jax.random.PRNGKey(seed))
        t = jax.random.randint(time_key, images.shape[:1], 0, timesteps)
        noise = jax.random.normal(noise_key, images.shape)
        signal = jnp.cumprod(1 - jnp.linspace(1e-4, 0.02, timesteps))[t].reshape(-1, 1, 1, 1)
        return jnp.mean((unet(p, jnp.sqrt(signal) * images + jnp.sqrt(1 - signal) * noise, t) - noise) ** 2)

    def kernel(n_in, n_out, size=3):
        return {"w": normal(rng, size, size, n_in, n_out, scale=n_in**-0.5 / size), "b": jnp.zeros(n_out)}

    def norm(n):
        return {"scale": jnp.ones(n), "bias": jnp.zeros(n)}

    def block(n_in, n_out):
        return {
            "norm1": norm(n_in),
            "conv1": kernel(n_in, n_out),
            "time": dense(rng, 2 * embedding, 2 * n_out),
            "norm2": norm(n_out),
            "conv2": kernel(n_out, n_out),
        } | ({"skip": kernel(n_in, n_out, 1)} if n_in != n_out else {})

    params = {
        "time": mlp(rng, embedding, 2 * embedding, 2 * embedding),
        "stem": kernel(3, 32),
        "down": [(block(32, 32), kernel(32, 32)), (block(32, 64), kernel(64, 64))],
        "middle": block(64, 64),
        "attention": {"norm": norm(64), "qkv": normal(rng, 64, 192, scale=1 / 8), "out": kernel(64, 64, 1)},
        "up": [block(128, 64), block(96, 32)],
        "norm": norm(32),
        "head": kernel(32, 3),
    }
    return adam_step(loss, params, normal(rng, 4 * scale, 32, 32, 3, scale=0.5), jnp.asarray(3))


def moe_train(scale=1):
    """Two layers of 8 gated experts, with top-2 routing and a capacity: one Adam step on 8 groups of 256 tokens."""
    rng, width, hidden, experts, chosen, tokens = np.random.default_rng(22), 128, 256, 8, 2, 256
    capacity = int(1.25 * chosen * tokens / experts)

    def route(logits):
        """One group's weights [token, expert, slot], and its balancing loss. First choices are seated first."""
        probabilities = jax.nn.softmax(logits, axis=-1)
        gates, choices = lax.top_k(probabilities, chosen)
        gates = gates / gates.sum(axis=-1, keepdims=True)
        wanted = jax.nn.one_hot(choices.T.reshape(-1), experts, dtype=jnp.int32)
        place = (jnp.cumsum(wanted, axis=0) * wanted - 1).reshape(chosen, tokens, experts)
        combine = jnp.einsum("sk,ksec->sec", gates, jax.nn.one_hot(place, capacity))
        return combine, experts * jnp.sum(wanted.mean(axis=0) * probabilities.mean(axis=0))

    def layer(p, x):
        logits = jnp.einsum("gsm,me->gse", x, p["router"])
        combine, balance = jax.vmap(route)(logits)
        seated = jnp.einsum("gsec,gsm->egcm", (combine > 0).astype(x.dtype), x)
        h = jax.nn.silu(jnp.einsum("egcm,emh->egch", seated, p["gate"])) * jnp.einsum("egcm,emh->egch", seated, p["up"])
        y = jnp.einsum("gsec,egcm->gsm", combine, jnp.einsum("egch,ehm->egcm", h, p["down"]))
        return y, 1e-2 * balance.mean() + 1e-3 * jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2)

    def loss(p, x, labels):
        penalty = 0.0
        for block in p["blocks"]:
            y, extra = layer(block, rms_norm(x, block["gain"]))
            x, penalty = x + y, penalty + extra
        return cross_entropy(apply_mlp([p["head"]], x), labels) + penalty

    def block():
        return {
            "gain": jnp.ones(width),
            "router": normal(rng, width, experts, scale=width**-0.5),
            "gate": normal(rng, experts, width, hidden, scale=width**-0.5),
            "up": normal(rng, experts, width, hidden, scale=width**-0.5),
            "down": normal(rng, experts, hidden, width, scale=hidden**-0.5),
        }

    params = {"blocks": [block(), block()], "head": dense(rng, width, 64)}
    x, labels = normal(rng, 8 * scale, tokens, width), integers(rng.integers(0, 64, (8 * scale, tokens)))
    return adam_step(loss, params, x, labels)


def molecules(scale=1):
    """1,728 atoms in chains of 8: a neighbour list from cells, then 10 Verlet steps with bonds, angles and torsions."""
    rng, spacing, cutoff, skin, dt = np.random.default_rng(23), 1.15, 2.3, 0.3, 0.004
    sites, cells, cell_capacity, most_neighbours = np.array([12 * scale, 12, 12]), (5 * scale, 5, 5), 28, 72
    # Each chain winds through the corners of one cube of the lattice.
    winding = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1], [1, 0, 0]])
    lattice = (2 * np.indices(sites // 2).reshape(3, -1).T[:, None] + winding).reshape(-1, 3)
    n = len(lattice)
    chains = np.arange(n).reshape(-1, 8)
    bonded = [np.lib.stride_tricks.sliding_window_view(chains, k, axis=1).reshape(-1, k) for k in (2, 3, 4)]

    def displacement(box, a, b):
        return jnp.mod(a - b + box / 2, box) - box / 2

    def neighbour_list(r, box):
        """For each atom, the unbonded atoms within the cutoff and skin, padded with n."""
        cell = jnp.floor(r / box * jnp.array(cells)).astype(jnp.int32) % jnp.array(cells)
        home = (cell[:, 0] * cells[1] + cell[:, 1]) * cells[2] + cell[:, 2]
        order = jnp.argsort(home)
        table = jnp.full((np.prod(cells), cell_capacity), n)
        table = table.at[home[order], jnp.arange(n) % cell_capacity].set(order).reshape(*cells, cell_capacity)
        around = [jnp.roll(table, shift, (0, 1, 2)) for shift in itertools.product((-1, 0, 1), repeat=3)]
        candidates = jnp.concatenate(around, axis=-1).reshape(np.prod(cells), -1)[home]
        atom = jnp.arange(n)[:, None]
        squares = jnp.sum(displacement(box, r[:, None], r[jnp.minimum(candidates, n - 1)]) ** 2, axis=-1)
        excluded = (candidates // 8 == atom // 8) & (jnp.abs(candidates - atom) <= 2)
        near = (squares < (cutoff + skin) ** 2) & (candidates < n) & ~excluded
        slot = jnp.where(near, jnp.cumsum(near, axis=1) - 1, most_neighbours)
        return jnp.full((n, most_neighbours), n).at[atom, slot].set(candidates, mode="drop")

    def potential(r, box, neighbours, bonds, angles, torsions):
        between = partial(displacement, box)

        def pair(a, b, real):
            square = jnp.where(real, jnp.sum(between(a, b) ** 2), cutoff**2)
            switch = jnp.where(square < cutoff**2, (1 - (square / cutoff**2) ** 4) ** 2, 0.0)
            return 4 * (square**-6 - square**-3) * switch

        def bond(atoms):
            return 100 * (jnp.linalg.norm(between(atoms[1], atoms[0])) - 1.1) ** 2

        def angle(atoms):
            u, v = between(atoms[0], atoms[1]), between(atoms[2], atoms[1])
            return 10 * (jnp.arccos(jnp.dot(u, v) / (jnp.linalg.norm(u) * jnp.linalg.norm(v))) - 1.8) ** 2

        def torsion(atoms):
            u, v, w = between(atoms[1:], atoms[:-1])
            first, second = jnp.cross(u, v), jnp.cross(v, w)
            return 1 + jnp.cos(3 * jnp.arctan2(jnp.linalg.norm(v) * jnp.dot(u, second), jnp.dot(first, second)))

        pairs = jax.vmap(jax.vmap(pair, (None, 0, 0)))(r, r[jnp.minimum(neighbours, n - 1)], neighbours < n)
        terms = ((bond, bonds), (angle, angles), (torsion, torsions))
        return pairs.sum() / 2 + sum(jax.vmap(term)(r[atoms]).sum() for term, atoms in terms)

    def step(r, v, box, *topology):
        neighbours = neighbour_list(r, box)
        energy_and_slope = jax.value_and_grad(lambda r: potential(r, box, neighbours, *topology))

        def verlet(state, _):
            r, v, slope = state
            v = v - dt / 2 * slope
            r = jnp.mod(r + dt * v, box)
            energy, slope = energy_and_slope(r)
            return (r, v - dt / 2 * slope, slope), energy

        return lax.scan(verlet, (r, v, energy_and_slope(r)[1]), None, length=10)

    positions = floats(spacing * (lattice + 0.5) + rng.uniform(-0.06, 0.06, (n, 3)))
    return step, (positions, normal(rng, n, 3), floats(spacing * sites), *map(integers, bonded))


def lattice_boltzmann(scale=1):
    """50 D2Q9 steps of flow past a cylinder on 400 x 100 cells, with an inlet, an outlet and bounce-back."""
    nx, ny, omega, speed = 400 * scale, 100, 1.7, 0.05
    directions = np.array([[0, 1, 0, -1, 0, 1, -1, -1, 1], [0, 0, 1, 0, -1, 1, 1, -1, -1]])
    weights = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4, np.float32)
    opposite = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])
    rightward, leftward, vertical = np.array([1, 5, 8]), np.array([3, 6, 7]), np.array([0, 2, 4])
    velocities = directions.astype(np.float32)

    def moments(f):
        density = jnp.sum(f, axis=-1)
        return density, jnp.einsum("xyq,dq->xyd", f, velocities) / density[..., jnp.newaxis]

    def equilibrium(density, u):
        along = jnp.einsum("dq,xyd->xyq", velocities, u)
        square = jnp.sum(u**2, axis=-1, keepdims=True)
        return density[..., jnp.newaxis] * weights * (1 + 3 * along + 4.5 * along**2 - 1.5 * square)

    def step(f, inflow, solid):
        def update(f, _):
            f = f.at[-1, :, leftward].set(f[-2, :, leftward])
            density, u = moments(f)
            u = u.at[0].set(inflow)
            known = f[0][:, vertical].sum(axis=-1) + 2 * f[0][:, leftward].sum(axis=-1)
            density = density.at[0].set(known / (1 - inflow[:, 0]))
            settled = equilibrium(density, u)
            f = f.at[0, :, rightward].set(settled[0, :, rightward])
            collided = jnp.where(solid[..., jnp.newaxis], f[..., opposite], f - omega * (f - settled))
            streamed = [jnp.roll(collided[..., q], tuple(directions[:, q]), axis=(0, 1)) for q in range(9)]
            return jnp.stack(streamed, axis=-1), None

        f, _ = lax.scan(update, f, None, length=50)
        _, u = moments(f)
        return f, u, jnp.gradient(u[..., 1], axis=0) - jnp.gradient(u[..., 0], axis=1)

    x, y = np.indices((nx, ny))
    u = np.stack([speed * (1 + 0.2 * np.sin(2 * np.pi * y / ny)), np.zeros((nx, ny))], axis=-1)
    solid = jnp.asarray((x - 80) ** 2 + (y - 50) ** 2 < 12**2)
    return step, (equilibrium(jnp.ones((nx, ny)), floats(u)), floats(u[0]), solid)


def ctc_align(scale=1):
    """32 padded utterances of 400 frames and 80 labels: the CTC loss, its gradient, and Viterbi's forced alignment."""
    rng, batch, frames, length, vocab, never = np.random.default_rng(25), 32 * scale, 400, 80, 48, -1e30

    def trellis(scores, labels):
        """Scores [frame, state] for the labels with blanks between, the first row, and the ways into each state."""
        states = jnp.zeros(2 * length + 1, labels.dtype).at[1::2].set(labels)
        may_skip = (states != 0) & (states != jnp.roll(states, 2))

        def ways(row):
            padded = jnp.pad(row, (2, 0), constant_values=never)
            return jnp.stack([row, padded[1:-1], jnp.where(may_skip, padded[:-2], never)])

        return scores[:, states], jnp.full(states.shape, never).at[0].set(0.0), ways

    def ctc(logits, labels, n_frames, n_labels):
        emissions, start, ways = trellis(jax.nn.log_softmax(logits), labels)

        def forward(alpha, inputs):
            emission, real = inputs
            return jnp.where(real, jax.nn.logsumexp(ways(alpha), axis=0) + emission, alpha), None

        alpha, _ = lax.scan(forward, start, (emissions, jnp.arange(frames) < n_frames))
        return -jnp.logaddexp(alpha[2 * n_labels], alpha[2 * n_labels - 1]) / n_labels

    def viterbi(logits, labels, n_frames, n_labels):
        emissions, start, ways = trellis(logits, labels)

        def forward(best, inputs):
            emission, real = inputs
            options = ways(best)
            return jnp.where(real, options.max(axis=0) + emission, best), jnp.where(real, options.argmax(axis=0), 0)

        best, moves = lax.scan(forward, start, (emissions, jnp.arange(frames) < n_frames))
        last = 2 * n_labels - (best[2 * n_labels - 1] > best[2 * n_labels])
        return lax.scan(lambda state, move: (state - move[state], state), last, moves, reverse=True)[1]

    def step(logits, *targets):
        loss_and_gradient = jax.value_and_grad(lambda logits: jax.vmap(ctc)(logits, *targets).mean())(logits)
        return loss_and_gradient, jax.vmap(viterbi)(logits, *targets)

    labels = rng.integers(1, vocab, (batch, length))
    n_frames, n_labels = rng.integers(300, frames + 1, batch), rng.integers(50, length + 1, batch)
    # A half-trained model: it leans towards the label that an even pace would put in each frame.
    paced = np.minimum(np.arange(frames) * n_labels[:, None] // n_frames[:, None], length - 1)
    logits = rng.standard_normal((batch, frames, vocab)) + 4 * np.eye(vocab)[np.take_along_axis(labels, paced, 1)]
    return step, (floats(logits), integers(labels), integers(n_frames), integers(n_labels))


def radiance_train(scale=1):
    """2,048 rays marched in 64 steps through 40^3 voxels of density and spherical harmonics: one Adam step."""
    rng, rays, samples, side = np.random.default_rng(26), 2048 * scale, 64, 40

    def trilinear(grid, point):
        at = jnp.clip((point + 1) / 2 * (side - 1), 0, side - 1.001)
        low = jnp.floor(at).astype(jnp.int32)
        corners = jnp.array(list(itertools.product((0, 1), repeat=3)))
        shares = jnp.prod(jnp.where(corners == 1, at - low, 1 - (at - low)), axis=-1)
        i, j, k = (low + corners).T
        return shares @ grid[i, j, k]

    def render(grid, origin, direction, key):
        direction = direction / jnp.linalg.norm(direction)
        crossings = (jnp.array([[-1.0], [1.0]]) - origin) / direction
        near, far = crossings.min(axis=0).max(), crossings.max(axis=0).min()
        t = near + (far - near) * (jnp.arange(samples) + jax.random.uniform(key, (samples,))) / samples
        features = jax.vmap(trilinear, (None, 0))(grid, origin + t[:, None] * direction)
        harmonics = jnp.concatenate([jnp.array([0.2821]), 0.4886 * direction])
        colour = jax.nn.sigmoid(jnp.sum(features[:, 1:].reshape(samples, 3, 4) * harmonics, axis=-1))
        alpha = 1 - jnp.exp(-jax.nn.softplus(features[:, 0]) * jnp.diff(t, append=far))
        weights = alpha * jnp.concatenate([jnp.ones(1), jnp.cumprod(1 - alpha[:-1] + 1e-10)])
        return jnp.sum(weights[:, None] * colour, axis=0) + (1 - weights.sum())

    def loss(grid, origins, directions, pixels, seed):
        keys = jax.random.split(jax.random.key(seed), rays)
        colours = jax.vmap(render, (None, 0, 0, 0))(grid, origins, directions, keys)
        variation = sum(jnp.mean(jnp.diff(grid[..., 0], axis=axis) ** 2) for axis in range(3))
        return jnp.mean((colours - pixels) ** 2) + 1e-3 * variation

    origins = rng.standard_normal((rays, 3))
    origins *= 3 / np.linalg.norm(origins, axis=-1, keepdims=True)
    directions, pixels = rng.uniform(-0.8, 0.8, (rays, 3)) - origins, rng.uniform(0, 1, (rays, 3))
    grid = normal(rng, side, side, side, 13)
    return adam_step(loss, grid, floats(origins), floats(directions), floats(pixels), jnp.asarray(5))


def gauss_newton(scale=1):
    """A Hessian-free step for an autoencoder on 512 rows: 12 rounds of conjugate gradients, then a line search."""
    rng = np.random.default_rng(27)

    def step(params, x, damping):
        theta, unravel = ravel_pytree(params)

        def model(theta):
            return apply_mlp(unravel(theta), x)

        def criterion(logits):
            return jnp.mean(jnp.sum(jax.nn.softplus(logits) - x * logits, axis=-1))

        logits, push = jax.linearize(model, theta)
        pull = jax.linear_transpose(push, theta)
        value, slope = jax.value_and_grad(criterion)(logits)
        (gradient,) = pull(slope)

        def curvature(v):
            return pull(jax.jvp(jax.grad(criterion), (logits,), (push(v),))[1])[0] + damping * v

        direction, _ = cg(curvature, -gradient, tol=0.0, maxiter=12)

        def too_long(search):
            rate, reached = search
            return (reached > value + 1e-2 * rate * jnp.vdot(gradient, direction)) & (rate > 1e-3)

        def attempt(rate):
            return rate, criterion(model(theta + rate * direction))

        rate, reached = lax.while_loop(too_long, lambda search: attempt(search[0] / 2), attempt(jnp.float32(1)))
        predicted = rate * jnp.vdot(gradient + rate / 2 * curvature(direction), direction)
        gain = (reached - value) / predicted
        damping = damping * jnp.select([gain > 0.75, gain < 0.25], [2 / 3, 3 / 2], 1.0)
        return reached, unravel(theta + rate * direction), damping

    pixels = 1 / (1 + np.exp(-rng.standard_normal((512 * scale, 16)) @ rng.standard_normal((16, 256)) / 2))
    return step, (mlp(rng, 256, 128, 32, 128, 256), floats(pixels), floats(3.0))


WORKLOADS = [
    mamba_train,
    diffusion_train,
    moe_train,
    molecules,
    lattice_boltzmann,
    ctc_align,
    radiance_train,
    gauss_newton,
]
