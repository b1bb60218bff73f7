"""The last stage for accelerators: a closed graph becomes StableHLO, which a PJRT plugin compiles."""

from murni.compiler.closing import Closed
from murni.compiler.stablehlo.lowering import Target
from murni.compiler.stablehlo.translation import translate
from murni.core.devices import platform
from murni.core.mesh import Mesh
from murni.primitives.products import conv_p
from murni.runtime.pjrt.platform import PjrtPlatform
from murni.runtime.pjrt.program import Program

__all__ = ["WHOLE", "portable_text", "program"]

WHOLE = frozenset([conv_p])  # The composite primitives that StableHLO has as they are.


def program(closed: Closed, mesh: Mesh, donated: tuple[bool, ...] = ()) -> Program:
    """`closed`, compiled as the program of each device of `mesh`."""
    found = platform()
    assert isinstance(found, PjrtPlatform)
    target = Target(found.name, found.name == "xla-cpu", found.client.callback)
    return Program(found, translate(closed, target, mesh.size, donated), mesh, donated)


def portable_text(closed: Closed, replicas: int = 1) -> str:
    """A module that holds its constants and has no custom call."""
    return translate(closed, Target(), replicas, embed_constants=True).text
