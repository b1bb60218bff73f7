"""Which release of JAX the alias says it is. Libraries choose their code paths by it."""

import importlib.metadata
import re
import sys

# The releases that the alias was tried against, and the first Python for which pip chooses the newer.
OLDEST, NEWEST, NEWEST_NEEDS_PYTHON = (0, 10, 2), (0, 12, 2), (3, 12)


def _installed() -> tuple[int, ...] | None:
    """The release of the real JAX, read from its metadata on disk."""
    for found in importlib.metadata.MetadataPathFinder.find_distributions(
        importlib.metadata.DistributionFinder.Context(name="jax")
    ):
        if numbers := re.match(r"(\d+)\.(\d+)\.(\d+)", found.version or ""):
            return tuple(map(int, numbers.groups()))
    return None


def _release() -> tuple[int, ...]:
    """Pip matched the libraries to the installed JAX, so that one, or the nearest that is covered."""
    if installed := _installed():
        return min(max(installed, OLDEST), NEWEST)
    return NEWEST if sys.version_info >= NEWEST_NEEDS_PYTHON else OLDEST


NUMBERS = _release()
RELEASE = ".".join(map(str, NUMBERS))
