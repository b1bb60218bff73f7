"""Bayesian regression by Hamiltonian Monte Carlo: four chains in one compiled function, beside least squares."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import murni
import murni.numpy as jnp
from murni import lax, random

CHAINS, WARM_UP, DRAWS = 4, 300, 1000
LEAPFROG_STEPS, STEP_SIZE = 20, 0.02


def features(x):
    return jnp.stack([jnp.ones_like(x), x, x**2], axis=-1)


def energy(position, x, y):
    """Minus the log posterior of three weights and the logarithm of the noise, under wide normal priors."""
    weights, log_noise = position[:-1], position[-1]
    errors = (features(x) @ weights - y) / jnp.exp(log_noise)
    return jnp.sum(errors**2) / 2 + len(y) * log_noise + jnp.sum((position / 10) ** 2) / 2


def transition(energy, position, key):
    """One HMC proposal, and whether it was accepted."""
    momentum_key, size_key, accept_key = random.split(key, 3)
    momentum = random.normal(momentum_key, position.shape)
    size = STEP_SIZE * random.uniform(size_key, minval=0.5, maxval=1.5)  # A fixed size can resonate.

    def leapfrog(_, point):
        halfway = point[0] + size / 2 * point[1]
        momentum = point[1] - size * murni.grad(energy)(halfway)
        return halfway + size / 2 * momentum, momentum

    proposal, final = lax.fori_loop(0, LEAPFROG_STEPS, leapfrog, (position, momentum))
    gain = energy(position) - energy(proposal) + jnp.sum(momentum**2 - final**2) / 2
    accepted = jnp.log(random.uniform(accept_key)) < gain
    return jnp.where(accepted, proposal, position), accepted


@murni.jit
def posterior(key, x, y):
    def step(position, key):
        position, accepted = transition(lambda position: energy(position, x, y), position, key)
        return position, (position, accepted)

    chain = murni.vmap(lambda keys: lax.scan(step, jnp.zeros(4), keys)[1])
    draws, accepted = chain(random.split(key, (CHAINS, WARM_UP + DRAWS)))
    return draws[:, WARM_UP:].reshape(-1, 4), accepted[:, WARM_UP:].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="hmc_regression.png", help="where to save the plot")
    options = parser.parse_args()

    x_key, noise_key, sampler_key = random.split(random.key(0), 3)
    x = random.uniform(x_key, (60,), minval=-2, maxval=2)
    y = features(x) @ jnp.array([1.0, -0.5, 0.8]) + 0.5 * random.normal(noise_key, x.shape)
    draws, acceptance = map(np.asarray, posterior(sampler_key, x, y))

    # With priors this wide, the posterior of the weights is close to the least-squares estimate and its errors.
    design = np.asarray(features(x), float)
    estimate, (residual,), *_ = np.linalg.lstsq(design, np.asarray(y, float))
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * residual / (len(x) - 3))
    print(f"acceptance rate {acceptance:.2f}")
    for i, (mean, spread) in enumerate(zip(draws.mean(0)[:3], draws.std(0))):
        print(f"weight {i}: posterior {mean:.3f} +- {spread:.3f}, least squares {estimate[i]:.3f} +- {errors[i]:.3f}")

    grid = jnp.linspace(-3, 3, 100)
    low, median, high = np.quantile(draws[:, :3] @ np.asarray(features(grid)).T, [0.025, 0.5, 0.975], axis=0)
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(grid, low, high, alpha=0.25, label="95% credible band")
    axes.plot(grid, median, label="posterior median")
    axes.plot(x, y, "k.", label="data")
    axes.set(xlabel="x", ylabel="y", title="Quadratic regression by HMC")
    axes.legend()
    figure.savefig(options.plot, dpi=120)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
