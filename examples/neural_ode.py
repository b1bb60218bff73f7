"""Learn the dynamics of a damped pendulum from noisy trajectories, by differentiating through an ODE solver."""

import argparse

from matplotlib.figure import Figure

import murni
import murni.numpy as jnp
from murni import lax, nn, optim, random

TIME_STEP = 0.2
STEPS = 1000


def pendulum(state):
    angle, speed = state
    return jnp.stack([speed, -jnp.sin(angle) - 0.2 * speed])


def solve(field, start, count):
    """`count` steps of the classical Runge-Kutta method."""

    def step(y, _):
        k1 = field(y)
        k2 = field(y + TIME_STEP / 2 * k1)
        k3 = field(y + TIME_STEP / 2 * k2)
        k4 = field(y + TIME_STEP * k3)
        y = y + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return lax.scan(step, start, length=count)[1]


def loss(field, starts, observed):
    predicted = murni.vmap(lambda start: solve(field, start, observed.shape[1]))(starts)
    return optim.squared_error(predicted, observed).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="neural_ode.png", help="where to save the plot")
    options = parser.parse_args()

    start_key, noise_key, model_key = random.split(random.key(0), 3)
    starts = random.uniform(start_key, (64, 2), minval=-1, maxval=1) * jnp.array([2.3, 1.5])
    observed = murni.vmap(lambda start: solve(pendulum, start, 10))(starts)
    observed += 0.02 * random.normal(noise_key, observed.shape)

    field = nn.MLP(2, 2, width_size=32, depth=2, activation=jnp.tanh, key=model_key)
    optimizer = optim.adam(optim.cosine_decay_schedule(1e-2, STEPS))
    state = optimizer.init(field)

    @murni.jit
    def step(field, state):
        value, gradients = murni.value_and_grad(loss)(field, starts, observed)
        updates, state = optimizer.update(gradients, state)
        return optim.apply_updates(field, updates), state, value

    for number in range(1, STEPS + 1):
        field, state, value = step(field, state)
        if number == 1 or number % 200 == 0:
            print(f"step {number} loss {value:.5f}")

    # A new start, followed for ten times as long as any training trajectory.
    true, learned = (solve(f, jnp.array([2.0, 0.0]), 100) for f in (pendulum, field))
    print(f"largest error on a new trajectory {jnp.abs(true - learned).max():.4f}")
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*observed.reshape(-1, 2).T, ".", color="0.8", markersize=3, label="training data")
    axes.plot(*true.T, label="pendulum")
    axes.plot(*learned.T, "--", label="neural ODE")
    axes.set(xlabel="angle", ylabel="angular speed", title="A trajectory that the model never saw")
    axes.legend(loc="upper right")
    figure.savefig(options.plot, dpi=120)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
