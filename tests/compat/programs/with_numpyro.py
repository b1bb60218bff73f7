"""Short jobs in NumPyro, whose results must not depend on what `jax` is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, infer
from numpyro.infer.autoguide import AutoNormal
from numpyro.ops.provenance import eval_provenance

Y = np.float32([0.5, 1.5, 0.75, 2.0])
KEY = jax.random.PRNGKey(0)


def _model():
    mean = numpyro.sample("mean", distributions.Normal(0, 5))
    spread = numpyro.sample("spread", distributions.LogNormal())
    numpyro.sample("y", distributions.Normal(mean, spread), obs=Y)


def a_few_steps_of_nuts():
    """Rounding makes longer chains part."""
    kernel = infer.NUTS(_model, step_size=0.1, adapt_step_size=False, max_tree_depth=3)
    mcmc = infer.MCMC(kernel, num_warmup=0, num_samples=5, progress_bar=False)
    mcmc.run(KEY)
    return mcmc.get_samples()


def variational_inference():
    svi = infer.SVI(_model, AutoNormal(_model), numpyro.optim.Adam(0.05), infer.Trace_ELBO())
    result = svi.run(KEY, 20, progress_bar=False)
    return result.params, result.losses


def provenance():
    found = eval_provenance(jax.jit(lambda x, y, z: (x + jnp.sin(y), 2 * z)), x=1.0, y=2.0, z=3.0)
    return [[name in names for name in "xyz"] for names in found]
