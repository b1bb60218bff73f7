"""Products and convolutions, in the forms for which devices have libraries."""

import math
from collections.abc import Hashable, Sequence

from murni.compiler.stablehlo.lowering import Lowering, lowers
from murni.compiler.stablehlo.narrow import are_bytes, narrowed, of_bytes
from murni.compiler.stablehlo.writing import Value, integer, integers, is_empty, numbers, pairs
from murni.core import dtypes
from murni.core.sizes import greater, is_symbolic, surely
from murni.core.types import ArrayType
from murni.primitives.arithmetic import mul
from murni.primitives.elementwise import select_p
from murni.primitives.products import Geometry, Labels, conv_p, dot_p
from murni.primitives.shapes import reshape_p, transpose_p
from murni.primitives.slicing import changes_axis, pad_p

_MAX_SPATIAL_AXES = 3  # What the libraries for GPUs take.
_NARROW_SIDE = 8  # A product with a shorter side gains nothing from narrow operands on a CPU.
_BYTE_TERMS = 8  # On a GPU, XLA can double a sum of bytes whose length is no multiple of this.
_FEW_CHANNELS = 16  # XLA's CPU compiler convolves no more than this many of bytes by plain loops.


def _precision(lower: Lowering, dtype: dtypes.DType) -> dict[str, str]:
    """By default a GPU or TPU multiplies float32 with fewer digits."""
    if lower.target.is_cpu or dtype in dtypes.HALVES or dtype == dtypes.int8:
        return {}
    return {"precision_config": "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"}


def _arranged(lower: Lowering, x: Value, labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> Value:
    return lower.transpose(x, [labels.index(label) for label in wanted if label in labels])


@lowers(dot_p)
def _dot(lower: Lowering, x: Value, y: Value, labels: Labels) -> Value:
    type, (left, right, result) = lower.type, labels
    if is_empty(x.type):
        return lower.zeros(type)
    if set(left) <= set(result):
        factors = [
            lower.broadcast(_arranged(lower, z, own, result), type.shape, sorted(map(result.index, own)))
            for z, own in ((x, left), (y, right))
        ]
        return lower.apply(mul, *factors)
    if not (lower.target.is_cpu and _is_thin(x, y, labels)):
        x, y = narrowed(lower, x, y)
        if are_bytes(x, y):
            return lower.convert(_dot_of_bytes(lower, x, y, labels), type.dtype)
    return lower.convert(_product(lower, x, y, labels, dtypes.computed_in(type.dtype)), type.dtype)


def _grouped(labels: Labels) -> tuple[list[int], ...]:
    """The labels of the batch, the rows, the columns and the sum."""
    left, right, result = labels
    rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
    return [a for a in result if a in left and a in right], rows, columns, [a for a in left if a not in result]


def _sides(x: Value, y: Value, labels: Labels) -> list[int]:
    """How many rows, columns and terms a product has."""
    sizes = dict(zip(labels[0] + labels[1], x.shape + y.shape))
    return [math.prod(map(sizes.__getitem__, group)) for group in _grouped(labels)[1:]]


def _is_thin(x: Value, y: Value, labels: Labels) -> bool:
    return min(_sides(x, y, labels)) < _NARROW_SIDE


def _dot_of_bytes(lower: Lowering, x: Value, y: Value, labels: Labels) -> Value:
    terms = _sides(x, y, labels)[2]
    if not lower.target.is_cpu and (is_symbolic(terms) or terms % _BYTE_TERMS):
        wide = [lower.barrier(lower.convert(z, dtypes.int32)) for z in (x, y)]  # Or XLA may narrow them again.
        return _dot_general(lower, wide[0], wide[1], labels, dtypes.int32)
    shared = set(labels[0]) & set(labels[1])
    shapes = [[size if a in shared else 1 for a, size in zip(own, z.shape)] for z, own in zip((x, y), labels)]
    return of_bytes(lower, lambda x, y: _product(lower, x, y, labels, dtypes.int32), (x, y), shapes)


def _product(lower: Lowering, x: Value, y: Value, labels: Labels, dtype: dtypes.DType) -> Value:
    if not lower.target.is_cpu or x.dtype == dtype:
        return _dot_general(lower, x, y, labels, dtype)
    if x.dtype in (dtypes.int8, dtypes.bfloat16) and not _is_thin(x, y, labels):
        return _as_matrices(lower, x, y, labels, dtype)
    return _dot_general(lower, lower.convert(x, dtype), lower.convert(y, dtype), labels, dtype)


def _as_matrices(lower: Lowering, x: Value, y: Value, labels: Labels, dtype: dtypes.DType) -> Value:
    """XLA's CPU library takes narrow operands only as plain matrices, and bfloat16 fails to run without it.

    The barriers keep XLA from folding a transpose into the product after it has counted on that library.
    """
    sizes, groups = dict(zip(labels[0] + labels[1], x.shape + y.shape)), _grouped(labels)
    stack, inner = (0,) * bool(groups[0]), (2, 3) if labels[1][-1] in groups[3] else (3, 2)
    plain = (*stack, 1, 3), (*stack, *inner), (*stack, 1, 2)

    def matrices(z: Value, own: Sequence[int], numbers: Sequence[int]) -> Value:
        ordered = _arranged(lower, z, own, [label for n in numbers for label in groups[n]])
        return lower.barrier(lower.reshape(ordered, [math.prod(sizes[a] for a in groups[n]) for n in numbers]))

    first, second = map(matrices, (x, y), labels, plain)
    product, order = lower.barrier(_dot_general(lower, first, second, plain, dtype)), groups[0] + groups[1] + groups[2]
    return _arranged(lower, lower.reshape(product, [sizes[label] for label in order]), order, labels[2])


def _dot_general(lower: Lowering, x: Value, y: Value, labels: Labels, dtype: dtypes.DType) -> Value:
    left, right, result = labels
    sizes = dict(zip(left + right, x.shape + y.shape))
    free = [label for label in result if label not in left or label not in right]
    if free and free[0] in right and free[-1] in left:  # The other order would need a transpose.
        x, y, left, right = y, x, right, left
    batch = [label for label in left if label in right and label in result]
    summed = [label for label in left if label not in result]
    order = batch + [label for label in left + right if label in free]
    parts = numbers(
        "dot",
        lhs_batching_dimensions=map(left.index, batch),
        rhs_batching_dimensions=map(right.index, batch),
        lhs_contracting_dimensions=map(left.index, summed),
        rhs_contracting_dimensions=map(right.index, summed),
    )
    wide = ArrayType([sizes[label] for label in order], dtype)
    product = lower.op("dot_general", [x, y], wide, dot_dimension_numbers=parts, **_precision(lower, x.dtype))
    return _arranged(lower, product, order, result)


def _untransposed(lower: Lowering, x: Value) -> tuple[Value, list[int]]:
    """`x[0]` as it lay before any transposes, and for each of its axes the axis of that array."""
    shape, labels = x.shape, list(range(x.ndim))
    while x.primitive in (transpose_p, reshape_p):
        inner = x.operands[0]
        if x.primitive is transpose_p:
            labels = [labels[x.params["order"].index(axis)] for axis in range(x.ndim)]
        elif [size for size in inner.shape if size != 1] == [size for size in x.shape if size != 1]:
            long = iter(label for label, size in zip(labels, x.shape) if size != 1)
            labels = [next(long) if size != 1 else 0 for size in inner.shape]
        else:
            break
        x = inner
    order = [label for label, size in zip(labels, x.shape) if size != 1]
    for label in range(1, len(shape)):
        if shape[label] == 1:
            order.insert(min(label - 1, len(order)), label)
    return lower.reshape(x, [shape[label] for label in order]), [order.index(label) for label in range(1, len(shape))]


def _groups_in_channels(lower: Lowering, x: Value) -> tuple[Value, list[int]]:
    """`x` with its first axis merged into its last, and where each axis but the first then is."""
    if are_bytes(x):  # Their library has one layout, so XLA must not fold a transpose into the convolution.
        stored = lower.barrier(x) if _untransposed(lower, x)[1] != [*range(x.ndim - 1)] else x
        return lower.reshape(stored, x.shape[1:]), list(range(x.ndim - 1))
    if x.shape[0] == 1:
        return _untransposed(lower, x)
    moved = lower.transpose(x, [*range(1, x.ndim - 1), 0, x.ndim - 1])
    return lower.reshape(moved, (*x.shape[1:-1], x.shape[0] * x.shape[-1])), list(range(x.ndim - 1))


def _layout(axes: Sequence[int], names: Sequence[object]) -> str:
    return f"[{', '.join(str(names[axes.index(place)]) for place in range(len(axes)))}]"


@lowers(conv_p)
def _conv(lower: Lowering, x: Value, kernel: Value, geometry: Geometry) -> Value:
    type = lower.type
    if is_empty(x.type) or is_empty(kernel.type):
        return lower.zeros(type)
    has_library = dtypes.kind(x.dtype) == "f" and 0 < len(geometry) <= _MAX_SPATIAL_AXES
    has_library &= not is_symbolic(x.shape[0], *(n for stride, _, _, *steps in geometry for n in (stride, *steps)))
    if not has_library and not (_takes_bytes(lower, kernel, geometry) and are_bytes(*narrowed(lower, x, kernel))):
        return lower.compose(conv_p.expand, x, kernel, geometry=geometry)  # type: ignore[arg-type]
    if x.dtype in dtypes.HALVES and lower.target.is_cpu:
        return lower.widened(x, kernel, geometry=geometry)
    if x.type.is_symbolic or kernel.type.is_symbolic or type.is_symbolic:
        return _dynamic_convolution(lower, x, kernel, geometry, type)
    if any(min(axis[1:3]) < 0 for axis in geometry):  # XLA is not safe with negative padding.
        widths = [(min(a[1], 0), min(a[2], 0), 0) if a[3] == 1 else (a[1], a[2], a[3] - 1) for a in geometry]
        padding = ((0, 0, 0), (0, 0, 0), *widths, (0, 0, 0))
        rest = tuple((a[0], a[1] - cut[0], a[2] - cut[1], 1, a[4]) for a, cut in zip(geometry, widths))
        return lower.apply(
            conv_p, lower.apply(pad_p, x, lower.constant(0, x.dtype), padding=padding), kernel, geometry=rest
        )
    if has_library:
        operands = (x, kernel) if lower.target.is_cpu else narrowed(lower, x, kernel)
        return _convolution(lower, *operands, geometry, type)
    shapes = (x.shape[0], 1, *x.shape[2:]), (*kernel.shape[:-1], 1)

    def product(x: Value, y: Value) -> Value:
        wide = conv_p.infer(x.type, y.type, geometry=geometry).with_dtype(dtypes.int32)
        return _convolution(lower, x, y, geometry, wide)

    return lower.convert(of_bytes(lower, product, narrowed(lower, x, kernel), shapes), type.dtype)


def _dynamic_convolution(lower: Lowering, x: Value, kernel: Value, geometry: Geometry, type: ArrayType) -> Value:
    """Padding that is symbolic or negative is an operation of its own. A kernel without taps gets one, to be valid."""
    (x, kernel), zero = narrowed(lower, x, kernel), lower.constant(0, type.dtype)
    widths, shape, rest = [(0, 0, 0)] * x.ndim, list(x.shape), list(geometry)
    for axis, (stride, before, after, spacing, dilation) in enumerate(geometry, 2):
        after += greater(1 - kernel.shape[axis - 1], 0)
        if is_symbolic(before, after) or min(before, after) < 0:
            widths[axis], rest[axis - 2] = (before, after, spacing - 1), (stride, 0, 0, 1, dilation)
            shape[axis] = greater(before + after + shape[axis] + greater(shape[axis] - 1, 0) * (spacing - 1), 0)
    if any(map(changes_axis, widths)):
        x = lower.pad_then_cut(x, lower.constant(0, x.dtype), tuple(widths), tuple(shape))
    result = _convolution(lower, x, lower.nonempty(kernel, range(1, kernel.ndim - 2)), tuple(rest), type)
    if surely(1, taps := math.prod(kernel.shape[1:-2])):
        return result
    return lower.apply(select_p, lower.compare(lower.size(taps), "GT", lower.size(0)), result, zero, masks=False)


def _takes_bytes(lower: Lowering, kernel: Value, geometry: Geometry) -> bool:
    """Whether a library has this convolution of bytes. Any other is quicker as a product of windows."""
    is_plain = len(geometry) == 2 and kernel.shape[0] == 1 and all(axis[3] == 1 for axis in geometry)
    return lower.target.is_cpu and is_plain and kernel.shape[-2] > _FEW_CHANNELS


def _convolution(lower: Lowering, x: Value, kernel: Value, geometry: Geometry, type: ArrayType) -> Value:
    space = range(len(geometry))
    (image, image_axes), (taps, tap_axes) = _groups_in_channels(lower, x), _groups_in_channels(lower, kernel)
    groups, channels_last = type.shape[0], ["b", *space, "f"]
    layouts = _layout(image_axes, channels_last), _layout(tap_axes, [*space, "i", "o"])
    strides, befores, afters, spacings, dilations = zip(*geometry)
    result = lower.op(
        "convolution",
        [image, taps],
        type.with_shape((*type.shape[1:-1], groups * type.shape[-1])),
        dimension_numbers=f"#stablehlo.conv<{layouts[0]}x{layouts[1]}->{_layout(range(image.ndim), channels_last)}>",
        window_strides=integers(strides),
        padding=pairs([*zip(befores, afters)]),
        lhs_dilation=integers(spacings),
        rhs_dilation=integers(dilations),
        feature_group_count=integer(groups),
        batch_group_count=integer(1),
        **_precision(lower, type.dtype),
    )
    if groups == 1:
        return lower.reshape(result, type.shape)
    apart = lower.reshape(result, (*type.shape[1:-1], groups, type.shape[-1]))
    return lower.transpose(apart, [type.ndim - 2, *range(type.ndim - 2), type.ndim - 1])
