"""Creation, conversion, shapes, and questions about types."""

import io

import jax
import numpy as np

from murni.core import settings
from table import bools, case, complexes, floats, ints
from table.numpy_elementwise import each

V, X, CUBE = floats(4), floats(3, 4), floats(2, 3, 4)
STATIC = ("jit", "grad")


def as_text(function, library, *args, **kwargs):
    return np.asarray(str(function(*args, **kwargs)))


def saved_and_loaded(_, library, x):
    library.numpy.save(file := io.BytesIO(), x)
    return library.numpy.load(io.BytesIO(file.getvalue()))


def archived(savez, library, x):
    savez(file := io.BytesIO(), x=x)
    return library.numpy.load(io.BytesIO(file.getvalue()))["x"]


def printed(_, library, x):
    before = library.numpy.get_printoptions()["precision"]
    with library.numpy.printoptions(precision=2):
        short = str(x)
        library.numpy.set_printoptions(precision=1)
        return np.asarray([short, str(x), str(before)])


def refusal(function, library):
    try:
        function([1], float)
    except NotImplementedError:
        return True
    return False


def in_64_bits(scalar_type, library):
    with jax.enable_x64(True), settings.using(x64=True):
        return np.asarray(scalar_type([1, 2**40]))


def method(name, *args, **kwargs):
    return lambda _, library, x: getattr(x, name)(*args, **kwargs)


CASES = [
    *each("array asarray copy zeros_like ones_like empty_like", X),
    *each("zeros ones empty", (2, 3), np.int8),
    *each("bool bool_ int8 int16 int32 uint8 uint16 uint32 float16 bfloat16 float32 single", ints(3)),
    *each("complex64 csingle", V),
    *each("int_ uint float_ complex_ int64 uint64 float64 double complex128 cdouble", via=in_64_bits, skip=STATIC),
    case("numpy.array", [[V, V], ([1, 2.5, True, floats()], ints(4))], ndmin=4),
    case("numpy.astype", X * 100, np.int8),
    case("numpy.full", (2, 4), V),
    case("numpy.full_like", ints(3), 2.5, shape=(2, 2)),
    case("numpy.arange", 10, -3, -4),
    case("numpy.arange", 0.5, 2, 0.25),
    case("numpy.linspace", V, 3.0, 5, axis=1, retstep=True),
    case("numpy.linspace", -3, 8, 4, endpoint=False, dtype=np.int32),
    case("numpy.logspace", V, 1, 3, base=2.0),
    case("numpy.geomspace", -floats(2, low=1), -8, 4),
    case("numpy.geomspace", 1, 1000, 4),
    case("numpy.meshgrid", V, ints(2), floats(3)),
    case("numpy.meshgrid", V, floats(3), sparse=True, indexing="ij"),
    case("numpy.fromfunction", (2, 3), via=lambda f, _, shape: f(lambda i, j: 10 * i + j, shape)),
    case("numpy.frombuffer", b"\x01\x02\x03\x04", np.uint16, skip=STATIC),
    case("numpy.fromstring", "1, 2.5", sep=",", skip=STATIC),
    case("numpy.from_dlpack", X, skip=STATIC),
    *each("fromfile fromiter", via=refusal, skip=STATIC),
    *each("save load", X, via=saved_and_loaded, skip=STATIC),
    case("numpy.savez", X, via=archived, skip=STATIC),
    *each("printoptions set_printoptions get_printoptions", V, via=printed, skip=STATIC),
    *each("eye tri", 3, 4, -1),
    case("numpy.eye", 3, k=np.array(1, np.int32)),
    case("numpy.identity", 2, bool),
    *each("tril triu", CUBE, 1),
    *each("diag diagflat", V, -1),
    case("numpy.diag", X, 2),
    case("numpy.diagonal", CUBE, -1, 2, 0),
    case("numpy.reshape", CUBE, (4, -1), order="F"),
    *each("ravel transpose matrix_transpose flip fliplr flipud unstack", CUBE),
    *each("atleast_1d atleast_2d atleast_3d", floats(), V, X),
    case("numpy.squeeze", floats(1, 3, 1), -1),
    case("numpy.expand_dims", X, (0, -2)),
    case("numpy.permute_dims", CUBE, (1, 2, 0)),
    *each("swapaxes rollaxis", CUBE, 0, 2),
    case("numpy.moveaxis", CUBE, (0, 1), (-1, 0)),
    *(case("numpy.rot90", CUBE, k, (2, 0)) for k in (1, 2, 3)),
    case("numpy.broadcast_to", floats(3, 1), (2, 3, 4)),
    case("numpy.broadcast_arrays", V, ints(3, 1)),
    *each("concatenate concat stack", [X, ints(3, 4)], axis=-1),
    *each("concatenate stack", CUBE, axis=1),
    case("numpy.concatenate", [X, V], axis=None),
    *each("vstack hstack dstack column_stack", [V, V]),
    case("numpy.block", [[X, floats(3, 1)], [V, 1.0]]),
    case("numpy.split", CUBE, [1, 3], -1),
    case("numpy.array_split", V, 3),
    *each("vsplit hsplit dsplit", floats(2, 4, 2), 2),
    case("numpy.tile", X, (2, 1, 2)),
    case("numpy.repeat", CUBE, 2, 1),
    case("numpy.repeat", X, [2, 0, 1], 0, via=lambda f, _, x, counts, axis: f(x, np.array(counts), axis)),
    case("numpy.repeat", V, np.int32([0, 2, 0, 1]), total_repeat_length=5),
    case("numpy.roll", CUBE, (1, -5), (0, 2)),
    case("numpy.roll", X, np.array(-14, np.int32)),
    *each("shape ndim size isscalar iscomplexobj isrealobj iterable array_str", X, via=as_text, skip=STATIC),
    case("numpy.array_repr", via=lambda f, _: np.asarray(f(V)), skip=STATIC),
    case("numpy.broadcast_shapes", (3, 1), (4,), via=as_text, skip=STATIC),
    *each("result_type promote_types can_cast issubdtype", "uint8", "int8", via=as_text, skip=STATIC),
    case("numpy.result_type", ints(2, dtype=np.int8), 1.5, via=as_text, skip=STATIC),
    case("numpy.issubdtype", "bfloat16", np.floating, skip=STATIC),
    case("numpy.isdtype", np.uint8, ("bool", "integral"), skip=STATIC),
    case("numpy.finfo", "bfloat16", via=as_text, skip=STATIC),
    case("numpy.iinfo", "int16", via=as_text, skip=STATIC),
    case("numpy.ndarray", X, via=method("view", np.uint8), skip=("grad", "vmap")),
    case("numpy.ndarray", ints(2, 4, high=999, dtype=np.int16), via=method("view", np.uint32)),
    case("numpy.ndarray", X, via=method("view", np.complex64)),
    case("numpy.ndarray", complexes(3), via=method("view", np.float32)),
    case("numpy.ndarray", bools(4), via=method("view", np.int32)),
    case("numpy.ndarray", ints(3, high=99999), via=method("byteswap")),
]
