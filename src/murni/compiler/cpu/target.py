"""A CPU, described as data."""

import functools
import glob
import os
from typing import NamedTuple

from murni.runtime.native.loader import Processor, host_processor


class Target(NamedTuple):
    processor: Processor
    vector_bytes: int
    registers: int
    has_fma: bool
    converts_float16: bool
    l2_bytes: int = 512 << 10
    multiplies_pairs: bool = False  # One instruction adds two bfloat16 products to each float32 lane.


def describe(processor: Processor, l2_bytes: int = 512 << 10) -> Target:
    features = {feature[1:] for feature in processor.features.split(",") if feature.startswith("+")}
    if processor.triple.startswith(("aarch64", "arm64")):
        return Target(processor, 16, 32, True, True, l2_bytes)
    wide = {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= features
    vector_bytes = 64 if wide else 32 if "avx" in features else 16
    has_fma, converts, pairs = (name in features for name in ("fma", "f16c", "avx512bf16"))
    return Target(processor, vector_bytes, 32 if wide else 16, has_fma, converts, l2_bytes, wide and pairs)


def _l2_bytes() -> int:
    for folder in glob.glob("/sys/devices/system/cpu/cpu0/cache/index*"):
        try:
            with open(os.path.join(folder, "level")) as level, open(os.path.join(folder, "size")) as size:
                if level.read().strip() == "2":
                    return min(max(int(size.read().strip().removesuffix("K")) << 10, 256 << 10), 2 << 20)
        except (OSError, ValueError):
            continue
    return 512 << 10


@functools.cache
def host() -> Target:
    return describe(host_processor(), _l2_bytes())
