"""Fourier transforms, signals and sampling."""

from table import case, complexes, floats, ints

CASES = [
    case("lax.fft", complexes(2, 3, 4), "ifft", (3, 4)),
    case("numpy.fft.fft", ints(5), 8, norm="ortho"),
    case("numpy.fft.ifft", floats(5, 2), 3, 0, "forward"),
    case("numpy.fft.rfft", floats(2, 7)),
    case("numpy.fft.irfft", complexes(2, 4)),
    case("numpy.fft.irfft", complexes(4), 7),
    case("numpy.fft.hfft", complexes(4), 5, norm="ortho"),
    case("numpy.fft.ihfft", floats(6)),
    case("numpy.fft.fft2", complexes(2, 3, 4)),
    case("numpy.fft.ifft2", complexes(2, 3, 4), (3, 3), (2, 0)),
    case("numpy.fft.rfft2", floats(3, 4)),
    case("numpy.fft.irfft2", complexes(3, 4), norm="ortho"),
    case("numpy.fft.fftn", floats(2, 3, 2)),
    case("numpy.fft.ifftn", complexes(2, 3, 4), axes=(1,)),
    case("numpy.fft.rfftn", floats(2, 3, 4), (4, 3), (2, 1)),
    case("numpy.fft.irfftn", complexes(2, 3, 4), (2, 2, 5)),
    case("numpy.fft.fftfreq", 5, floats(low=1)),
    case("numpy.fft.rfftfreq", 6, 0.1),
    case("numpy.fft.fftshift", floats(3, 4)),
    case("numpy.fft.ifftshift", floats(3, 5), 1),
    case("scipy.fft.dct", floats(2, 5), n=6),
    case("scipy.fft.idct", floats(5, 2), axis=0, norm="ortho"),
    case("scipy.fft.dctn", floats(3, 4), norm="ortho"),
    case("scipy.fft.idctn", floats(3, 4), s=(2, 5)),
    case("scipy.signal.convolve", floats(3, 4), ints(2, 2)),
    case("scipy.signal.convolve", floats(3), floats(6), "same"),
    case("scipy.signal.correlate", complexes(3), complexes(6), "valid"),
    case("scipy.signal.convolve2d", floats(4, 5), floats(2, 3), "same"),
    case("scipy.signal.correlate2d", floats(4, 5), floats(2, 3), "same"),
    case("scipy.signal.fftconvolve", floats(2, 7), floats(2, 4), "same", axes=[1]),
    case("scipy.signal.fftconvolve", complexes(4, 3), floats(2, 2), "valid"),
    case("scipy.signal.detrend", floats(7, 2), 0, bp=3),
    case("scipy.signal.stft", floats(21, 2), 2.0, nperseg=8, noverlap=5, boundary="even", axis=0),
    case("scipy.signal.istft", complexes(5, 4), 2.0),
    case("scipy.signal.csd", floats(2, 30), floats(2, 30, seed=1), nperseg=8, nfft=9, scaling="spectrum"),
    case("scipy.signal.welch", floats(40), 3.0, ("tukey", 0.5), 8, detrend="linear", average="median"),
    *(
        case("scipy.ndimage.map_coordinates", floats(3, 4), [3 * floats(6), 3 * floats(6, seed=1)], 1, mode, 0.5)
        for mode in ("constant", "wrap", "mirror", "reflect")
    ),
    case("scipy.ndimage.map_coordinates", ints(5), 4 * floats(1, 6), 0, "nearest"),
]
