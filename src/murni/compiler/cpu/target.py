"""A CPU, described as data."""

import functools
import glob
import os
from typing import NamedTuple

from murni.core import dtypes
from murni.core.dtypes import DType
from murni.runtime.native.loader import Processor, host_processor

_USUAL_L2_BYTES = 512 << 10  # Where the system does not say.


class DotInstruction(NamedTuple):
    """Multiplies `group` neighbouring elements of two vectors pairwise, and adds them to one lane of a third."""

    name: str
    feature: str  # LLVM's name for the extension that has it.
    operand: DType
    result: DType
    intrinsic: str  # It takes (sums, x, y). `{bits}` stands for the width of a vector,
    widths: tuple[int, ...]  # which is one of these.
    element: str  # LLVM's type for an element of x and y.

    @property
    def group(self) -> int:
        return self.result.itemsize // self.operand.itemsize

    def __repr__(self) -> str:
        return self.name


DOT_INSTRUCTIONS = (
    DotInstruction(
        "vdpbf16ps",
        "avx512bf16",
        dtypes.bfloat16,
        dtypes.float32,
        "llvm.x86.avx512bf16.dpbf16ps.{bits}",
        (128, 256, 512),
        "bfloat",
    ),
    DotInstruction(
        "vpdpwssd", "avx512vnni", dtypes.int16, dtypes.int32, "llvm.x86.avx512.vpdpwssd.{bits}", (128, 256, 512), "i16"
    ),
)


class Target(NamedTuple):
    processor: Processor
    vector_bytes: int
    registers: int  # Vector registers.
    has_fma: bool
    converts_float16: bool
    l2_bytes: int = _USUAL_L2_BYTES  # Of one core.
    dot_instructions: tuple[DotInstruction, ...] = ()
    l1_bytes: int = 32 << 10  # The least that a current core has.

    @property
    def has_avx512(self) -> bool:
        """It brings fast masked stores, and an instruction that scales by a power of two."""
        return self.vector_bytes == 64


def describe(processor: Processor, l2_bytes: int = _USUAL_L2_BYTES) -> Target:
    features = {feature[1:] for feature in processor.features.split(",") if feature.startswith("+")}
    dots = tuple(instruction for instruction in DOT_INSTRUCTIONS if instruction.feature in features)
    if processor.triple.startswith(("aarch64", "arm64")):
        return Target(processor, 16, 32, True, True, l2_bytes, dots)
    wide = {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= features
    vector_bytes = 64 if wide else 32 if "avx" in features else 16
    return Target(processor, vector_bytes, 32 if wide else 16, "fma" in features, "f16c" in features, l2_bytes, dots)


def _l2_bytes() -> int:
    for folder in glob.glob("/sys/devices/system/cpu/cpu0/cache/index*"):
        try:
            with open(os.path.join(folder, "level")) as level, open(os.path.join(folder, "size")) as size:
                if level.read().strip() == "2":
                    return min(max(int(size.read().strip().removesuffix("K")) << 10, 256 << 10), 2 << 20)
        except (OSError, ValueError):
            continue
    return _USUAL_L2_BYTES


@functools.cache
def host() -> Target:
    return describe(host_processor(), _l2_bytes())
