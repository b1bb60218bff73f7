"""Window adaptation and NUTS on a hierarchical regression."""

import json

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from timing import timed

rng = np.random.default_rng(0)
group, x = np.arange(400) % 10, rng.normal(size=400).astype("float32")
y = ((1 + 0.7 * rng.normal(size=10))[group] + 2 * x + 0.5 * rng.normal(size=400)).astype("float32")


def logdensity(p):
    tau, sigma = jnp.exp(p["log_tau"]), jnp.exp(p["log_sigma"])
    prior = stats.norm.logpdf(p["mu"], 0, 5) + stats.norm.logpdf(p["beta"], 0, 5) + p["log_tau"] + p["log_sigma"]
    prior += (
        stats.cauchy.logpdf(tau, 0, 2) + stats.expon.logpdf(sigma) + stats.norm.logpdf(p["alpha"], p["mu"], tau).sum()
    )
    return prior + stats.norm.logpdf(y, p["alpha"][group] + p["beta"] * x, sigma).sum()


start = {"mu": 0.0, "beta": 0.0, "log_tau": 0.0, "log_sigma": 0.0, "alpha": jnp.zeros(10)}
warmup = blackjax.window_adaptation(blackjax.nuts, logdensity)
(state, tuned), _ = timed("warmup", lambda: warmup.run(jax.random.key(0), start, num_steps=500), repeat=1)
kernel = blackjax.nuts(logdensity, **tuned).step


@jax.jit
def chain(key):
    def step(state, key):
        state, _ = kernel(key, state)
        return state, state.position

    return jax.lax.scan(step, state, jax.random.split(key, 4000))[1]


samples = timed("chain", chain, jax.random.key(1), repeat=2)
assert blackjax.ess(samples["beta"][None]) > 500
print(json.dumps({name: float(v.mean()) for name, v in samples.items() if name != "alpha"} | {"tolerance": 0.03}))
