"""What compiled code needs while it runs: threads, memory, loaded code and calls back into Python."""

from murni.runtime import platforms  # noqa: F401  The first says which devices there are.
from murni.runtime.distributed import joining

joining.prepare()
