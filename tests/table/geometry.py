"""Rotations, interpolation on grids, and vector quantisation."""

import numpy as np

from table import case, floats

GRID = np.float32([-2, -0.5, 0.25, 1.5]), np.float32([-1.5, 0, 2])
TRANSFORM = "scipy.spatial.transform."


def forms(rotation, _, mrp, vectors):
    turns = rotation.from_mrp(mrp)
    return turns.as_quat(True, True), turns.as_euler("xzy"), turns.apply(vectors)


def slerp(cls, library, times, rotvecs, at):
    return cls.init(times, library.scipy.spatial.transform.Rotation.from_rotvec(rotvecs))(at).as_quat()


def interpolated(cls, _, points, values, at, **options):
    return cls(points, values, **options)(at)


CASES = [
    case(TRANSFORM + "Rotation", floats(2, 3), floats(3), via=forms, tolerance=1e-4),
    case(TRANSFORM + "Slerp", GRID[0], floats(4, 3), floats(5), via=slerp),
    *(
        case("scipy.interpolate.RegularGridInterpolator", GRID, floats(4, 3, 2), floats(9, 2), via=interpolated, **own)
        for own in ({"fill_value": 3.0}, {"method": "nearest", "fill_value": None})
    ),
    case("scipy.cluster.vq.vq", floats(7, 3), floats(4, 3)),
]
