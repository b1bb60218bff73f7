import os
import tempfile

os.environ.setdefault("MURNI_VERIFY", "1")
os.environ.setdefault("MURNI_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"murni-tests-{os.getuid()}"))
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# As an oracle JAX only has to be right, and it compiles much faster without optimising.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
