"""Fit a hidden Markov model by EM and decode it, then smooth a linear Gaussian model."""

import json

import jax
import jax.numpy as jnp
import jax.random as jr
from dynamax.hidden_markov_model import GaussianHMM
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from timing import timed

hmm = GaussianHMM(num_states=3, emission_dim=2)
truth, _ = hmm.initialize(jr.PRNGKey(0), emission_means=jnp.array([[0.0, 0], [3, 0], [0, 3]]))
_, emissions = hmm.sample(truth, jr.PRNGKey(1), num_timesteps=500)
params, properties = hmm.initialize(jr.PRNGKey(2))
params, log_probs = hmm.fit_em(params, properties, emissions, num_iters=10, verbose=False)
states = timed("viterbi", jax.jit(hmm.most_likely_states), params, emissions)

ssm = LinearGaussianSSM(state_dim=4, emission_dim=2)
model, _ = ssm.initialize(jr.PRNGKey(3))
_, observed = ssm.sample(model, jr.PRNGKey(4), num_timesteps=200)
posterior = timed("smoother", jax.jit(ssm.smoother), model, observed)
found = {
    "first": log_probs[0],
    "last": log_probs[-1],
    "states": states.mean(),
    "evidence": posterior.marginal_loglik,
    "smoothed": jnp.abs(posterior.smoothed_means).mean(),
}
print(json.dumps({name: float(value) for name, value in found.items()}))
