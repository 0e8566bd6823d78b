"""Signal and image work, in plain NumPy."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.frontend.numpy.programs.catalogue import program


def picture(rng, n):
    return (rng.integers(0, 256, (n, n + 3, 3), dtype=np.uint8),)


@functools.lru_cache
def mel_filters(bands, size, rate):
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 1400), bands + 2)
    bins = np.floor((size + 1) * 700 * (10 ** (mels / 2595) - 1) / rate).astype(int)
    filters = np.zeros((bands, size // 2 + 1))
    for band in range(bands):
        left, centre, right = bins[band : band + 3]
        filters[band, left:centre] = np.linspace(0, 1, centre - left, endpoint=False)
        filters[band, centre:right] = np.linspace(1, 0, right - centre, endpoint=False)
    return filters


@program(lambda rng, n: (rng.normal(size=40 * n).astype(np.float32),))
def log_mel_spectrogram(audio):
    audio = np.append(audio[0], audio[1:] - 0.97 * audio[:-1])
    frames = sliding_window_view(np.pad(audio, 32, mode="reflect"), 64)[::16] * np.hanning(64)
    power = np.abs(np.fft.rfft(frames)) ** 2
    decibels = 10 * np.log10(np.maximum(power @ mel_filters(6, 64, 8000).T, 1e-10))
    return np.maximum(decibels, decibels.max() - 80).astype("float32")


@program(lambda rng, n: (rng.normal(size=5 * n), 100.0))
def band_pass(x, rate):
    spectrum = np.fft.rfft(x)
    frequencies = np.fft.rfftfreq(x.size, d=1 / rate)
    spectrum[(frequencies < 5) | (frequencies > 30)] = 0
    return np.fft.irfft(spectrum, n=len(x)), frequencies[np.abs(spectrum).argmax()]


@program(lambda rng, n: (rng.normal(size=4 * n),))
def envelope_and_phase(x):
    n = len(x)
    gain = np.zeros(n)
    gain[0] = gain[n // 2] = 1
    gain[1 : n // 2] = 2
    analytic = np.fft.ifft(np.fft.fft(x) * gain)
    return abs(analytic), np.gradient(np.unwrap(np.angle(analytic)))


@program(lambda rng, n: (rng.normal(size=6 * n),))
def peaks_and_lag(x):
    smooth = np.convolve(x, np.ones(5) / 5, mode="same")
    peaks = np.nonzero((smooth[1:-1] > smooth[:-2]) & (smooth[1:-1] > smooth[2:]))[0] + 1
    correlation = np.correlate(smooth, smooth, "full")[len(x) - 1 :]
    crossings = np.sum(np.signbit(x[1:]) != np.signbit(x[:-1]))
    return peaks, smooth[peaks], correlation / correlation[0], crossings


@program(lambda rng, n: (rng.integers(-30000, 30000, (3 * n, 2), dtype=np.int16), 0.75))
def resample_and_compand(pcm, ratio):
    mono = pcm.astype(np.float32).mean(axis=1) / np.iinfo(pcm.dtype).max
    times = np.arange(0, len(mono) - 1, 1 / ratio)
    x = np.interp(times, np.arange(len(mono)), mono)
    return np.round((np.sign(x) * np.log1p(255 * np.abs(x)) / np.log(256) + 1) * 127.5).astype(np.uint8)


@program(picture)
def resize_for_a_network(image, size=8):
    height, width = image.shape[:2]
    ys, xs = np.linspace(0, height - 1, size), np.linspace(0, width - 1, size)
    y0, x0 = np.floor(ys).astype(int), np.floor(xs).astype(int)
    y1, x1 = np.minimum(y0 + 1, height - 1), np.minimum(x0 + 1, width - 1)
    wy, wx = (ys - y0)[:, None, None], (xs - x0)[None, :, None]
    top = image[np.ix_(y0, x0)] * (1 - wx) + image[np.ix_(y0, x1)] * wx
    bottom = image[y1][:, x0] * (1 - wx) + image[y1][:, x1] * wx
    scaled = ((top * (1 - wy) + bottom * wy)[..., ::-1] / 255 - [0.485, 0.456, 0.406]) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(np.expand_dims(scaled.transpose(2, 0, 1), 0), dtype=np.float32)


@program(picture)
def sobel_edges(image):
    grey = np.pad(np.dot(image[..., :3], [0.299, 0.587, 0.114]), 1, mode="edge")
    kernel = np.outer([1, 2, 1], [-1, 0, 1])
    gx, gy = np.zeros(image.shape[:2]), np.zeros(image.shape[:2])
    for i, j in np.ndindex(3, 3):
        window = grey[i : i + image.shape[0], j : j + image.shape[1]]
        gx += kernel[i, j] * window
        gy += kernel.T[i, j] * window
    magnitude = np.hypot(gx, gy)
    magnitude[[0, -1], :] = magnitude[:, [0, -1]] = 0
    return magnitude, np.median(sliding_window_view(grey, (3, 3)), axis=(-2, -1))


@program(picture)
def equalise_and_threshold(image):
    green = image[:, :, 1]
    counts, _ = np.histogram(green.flatten(), 256, [0, 256])
    cdf = counts.cumsum()
    lookup = np.uint8(255 * cdf / cdf[-1])
    share, mass = cdf / green.size, np.cumsum(counts * np.arange(256)) / green.size
    between = (mass[-1] * share - mass) ** 2 / (share * (1 - share) + 1e-12)
    return lookup[green], np.packbits(green > np.nanargmax(between), axis=-1)


@program(picture)
def letterbox_and_vignette(image):
    h, w, _ = image.shape
    side = max(h, w)
    canvas = np.full((side, side, 3), 114, dtype=image.dtype)
    top, left = (side - h) // 2, (side - w) // 2
    canvas[top : top + h, left : left + w] = np.fliplr(image)
    y, x = np.ogrid[:side, :side]
    canvas[(x - side / 2) ** 2 + (y - side / 2) ** 2 > (side / 2) ** 2] //= 2
    even = side // 2 * 2
    return np.rot90(canvas), canvas[:even, :even].reshape(side // 2, 2, side // 2, 2, 3).max(axis=(1, 3))


@program(lambda rng, n: (rng.random((n, n + 1)),))
def phase_correlation(image):
    moved = np.roll(image, (2, 3), axis=(0, 1))
    cross = np.fft.fft2(moved) * np.fft.fft2(image).conj()
    surface = np.fft.ifft2(cross / np.abs(cross)).real
    return np.array(np.unravel_index(np.argmax(surface), surface.shape)), np.fft.fftshift(surface)
