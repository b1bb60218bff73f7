"""NUTS on a hierarchical regression, with diagnostics and a posterior predictive."""

import json

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from timing import timed

rng = np.random.default_rng(0)
group, x = np.arange(400) % 10, rng.normal(size=400).astype("float32")
y = ((1 + 0.7 * rng.normal(size=10))[group] + 2 * x + 0.5 * rng.normal(size=400)).astype("float32")


def model(group, x, y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(2))
    beta, sigma = numpyro.sample("beta", dist.Normal(0, 5)), numpyro.sample("sigma", dist.Exponential(1))
    with numpyro.plate("groups", 10):
        alpha = numpyro.sample("alpha", dist.Normal(mu, tau))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(alpha[group] + beta * x, sigma), obs=y)


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=2000, num_chains=2, chain_method="vectorized", progress_bar=False)


def run():
    mcmc.run(jax.random.PRNGKey(0), group, x, y)
    return mcmc.get_samples()


samples = timed("run", run, repeat=1)
mcmc.print_summary()
predicted = Predictive(model, samples)(jax.random.PRNGKey(1), group, x)["y"]
means = {name: float(samples[name].mean()) for name in ("mu", "tau", "beta", "sigma")}
print(json.dumps(means | {"predicted": float(predicted.mean()), "tolerance": 0.03}))
