"""A use of every supported function, as source. The last statement is the result.

The letters are arguments, made in `operands`. Each group says which dtypes and values it is tried on.
Cases are separated by a line break or by ¦, and a line that is indented further continues the one before.
"""

from typing import NamedTuple

from asyncflow import ops


class Case(NamedTuple):
    source: str
    # Dtype kinds, with "e" for float16 and "g" for bfloat16.
    kinds: str
    # Whether to include NaN, infinities and the extremes of integers.
    extremes: bool


def _group(kinds, extremes, text):
    return [
        Case(source.strip(), kinds, extremes)
        for line in text.replace("\n        ", " ").strip().splitlines()
        for source in line.split(" ¦ ")
    ]


ALL, REAL = "biufceg", "biufe"

UFUNCS = [
    Case(f"np.{ufunc.__name__}({'a, b' if ufunc.nin == 2 else 'a'})", ALL, True) for ufunc in ops.UFUNCS
]

OPERATORS = _group(REAL + "g", True, """
    a + k, k - a, a * r, r / a, a // k, a % k, -a, abs(a), divmod(a, b) ¦ a ** 2, a ** 0.5, 2.0 ** a, a ** 1
    a < k, a == r, a >= 300, a != -1, a > 2**70 ¦ a & b, a | k, a ^ b, ~a, a << 2, a >> k
    k / 2, k // 2, k % 3, k * r, -k, k ** 2, k > r, (k > 0) + (k > 1), a + k * 2, round(r), 2.0 ** k
    np.add(a, b, dtype=float), np.multiply(k, r), np.sqrt(k * k), np.maximum(a, k), np.less(a, [1.5])
    o = np.array(a); np.add(a, a, out=o, where=c); o ¦ o = np.zeros(a.shape); np.negative(a, o); o
    o = np.array(a); o += 1; o *= o; o ¦ o = np.zeros(a.shape); np.divmod(a, 3, out=(None, o))
    np.add.outer(v, u), np.maximum.outer(v, k) ¦ np.add.reduce(m), np.fmax.reduce(t, (0, 2), initial=1)
    np.subtract.reduce(m, 1), np.logical_xor.reduce(m, keepdims=True) ¦ np.bitwise_or.reduce(m, None)
    np.maximum.accumulate(m, 1), np.add.accumulate(v), np.logical_or.accumulate(v)
    np.minimum.reduceat(v, abs(i + (i < 0))) ¦ o = v.copy(); np.add.at(o, i, 1); np.maximum.at(o, i, w[i]); o
    o = m.copy(); np.subtract.at(o, (i, slice(1)), 2); np.negative.at(o, i); o
""")  # fmt: skip

SHAPES = _group(ALL, True, """
    np.ndim(a), np.shape(a), np.size(a), np.size(m, 1), a.size, a.nbytes, len(v)
    a.T, t.mT, np.transpose(t, (1, -1, 0))
    np.reshape(m, m.shape[::-1]), a.reshape(-1), m.reshape(m.shape[::-1], order="F")
    np.ravel(a), m.ravel("F"), a.flatten()
    t.transpose(2, 0, 1), np.moveaxis(t, 0, -1), np.swapaxes(t, 0, 1), t.swapaxes(1, 2), np.rollaxis(t, 2)
    np.matrix_transpose(t), np.linalg.matrix_transpose(m)
    np.expand_dims(a, (0, -1)), np.squeeze(a[None], 0), a[None].squeeze(0)
    np.atleast_1d(a), np.atleast_2d(a, k), np.atleast_3d(a)
    np.broadcast_to(v, (2, *v.shape)), np.broadcast_shapes(v.shape, (3, 1))
    np.broadcast_arrays(v[:, None], u, k)
    np.diagonal(m, k), t.diagonal(-1, 2, 0), np.linalg.diagonal(t, offset=1)
    np.lib.stride_tricks.sliding_window_view(m, 2, axis=0)
    np.flip(a), np.flipud(m), np.fliplr(m), np.rot90(m), np.rot90(t, 3, (2, 0))
    np.roll(a, k), np.roll(m, (1, -2), (0, 1)), np.roll(m, 1, (0, 1)) ¦ np.resize(a, (2, 3))
    np.concatenate([v, u]), np.concatenate((m, p), -1), np.concatenate([a, b], None),
        np.concatenate(np.stack([m, p]))
    np.stack([a, b], -1), np.vstack([v, w]), np.hstack([v, k, u]), np.dstack([m, p]), np.column_stack([v, m])
    np.append(a, k), np.append(m, p, axis=0), np.block([[m, p], [p, m]]), np.r_[v, 1, 0:3], np.c_[v, w]
    np.array_split(v, 3), np.split(m, [1, k], 1), np.split(np.vstack([m, p]), 2), np.unstack(np.stack([a, b]))
    np.hsplit(m, [1]), np.vsplit(m, [2]), np.dsplit(t, 1)
    np.tile(a, 2), np.tile(v, (2, 1, abs(k))), np.tile(t, (1, 2))
    np.repeat(a, 2), m.repeat(abs(k), 1), np.repeat(m, np.arange(len(m)) % 3, axis=0)
    np.delete(v, k), np.delete(m, i, 0), np.delete(m, slice(None, None, 2), 1)
    np.insert(v, k, v), np.insert(m, i, 1, axis=0), np.insert(m, 0, m[:, 0], 1)
    np.pad(m, 1), np.pad(v, (abs(k), 2), constant_values=1),
        np.pad(m, [(1, 0), (2, 1)], constant_values=[(1, 2), (3, 4)])
    [np.pad(m, (1, 5), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    np.array([a, b]), np.array([[k, r], [1, 2]]), np.asarray(a), np.asanyarray(k), np.array(a, ndmin=2),
        np.copy(a), a.copy()
    np.ascontiguousarray(a), np.asfortranarray(m), a.astype(complex), np.astype(v, bool), np.complex64(a),
        v.view()
    np.zeros(a.shape), np.ones((len(v), 2), a.dtype), np.full(m.shape, r), np.full((2, len(v)), v),
        np.empty(a.shape).shape
    np.zeros_like(a), np.ones_like(a, int), np.full_like(a, 1), np.zeros_like(a, shape=3),
        np.empty_like(a).shape
    np.eye(len(v)), np.eye(*m.shape, k), np.identity(len(v), int), np.tri(*m.shape, k=k), np.tril(t, k),
        np.triu(m, k)
    np.diag(v, k), np.diag(m), np.diagflat(m)
    np.meshgrid(v, u), np.meshgrid(v, u, w, indexing="ij", sparse=True)
    np.indices(m.shape), np.fromfunction(lambda x, y: x - y, m.shape), np.mgrid[: len(v), 1:3],
        np.ogrid[: len(v), :2]
    np.tril_indices(len(v), k), np.triu_indices(len(v), 1, 3), np.tril_indices_from(m),
        np.triu_indices_from(m, k)
    np.diag_indices(len(v)), np.diag_indices_from(s), m[np.ix_(i, m[0] != 0)]
    np.unravel_index(np.arange(t.size), t.shape), np.ravel_multi_index((i, i), m.shape, "wrap", "F")
    np.iscomplexobj(a), np.isrealobj(a), np.isscalar(k), np.isscalar(v), np.iterable(v), np.can_cast(v, int),
        np.result_type(v, r).itemsize
    np.require(m, requirements="C"), np.real_if_close(a.real), np.array_equiv(m, m[:1]),
        np.broadcast(m, v[:, None]).shape, a == None
    np.fromiter((e for e in (k, r)), float), np.common_type(v.real)(1),
        [e for _, e in np.ndenumerate(np.resize(a, (1, 2)))]
    o = m.copy(); o[0, 0] = 1; np.lib.stride_tricks.as_strided(o, (2, o.size - 1), o.strides[1:] * 2)
    np.real(a), np.imag(a), a.real, a.imag, np.isreal(a), np.iscomplex(a), a.conj(), a.conjugate()
""")  # fmt: skip

INDEXING = _group(ALL, True, """
    a[...], a[()], a[None, ..., None], v[1:], v[::-1], v[k:], v[:k], m[-2:, ::2], t[..., 3:0:-2]
    v[::k], m[k::k, -1:1:k]
    v[k], m[k], m[:, k], t[0, :, -1], m[k, 0]
    v[i], m[i, :1], m[[0, -1]], v[i[:, None]], v[[]]
    m[i, 0], t[i, :, 0], t[:, 0, [0, 0]], t[i[:, None], [0], None], t[None, i, ..., [0]], t[0, ..., [0], 0]
    a[c], m[v != 0], t[:, m[0] != 0], t[m != 0, 1:], v[True], t[v != 0, :, 0]
    o = v.copy(); o[1:] = o[:-1]; o[::2] = 1; o
    o = v.copy(); o[::k] = 0; o
    o = m.copy(); o[k] = 1; o[:, 0] = v; o[..., None] *= 1; o
    o = np.array(a); o[c] = 0; o[~c] = a[~c]; o
    o = t.copy(); o[i, :, 0] = m[i]; o[1:, [0], ::-1] = 1; o[None, 0] = t[-1]; o
    o = m.copy(); o[v != 0] = m[0]; o[:, m[0] == 0] = 1; o.flat[::2] = [1, 0]; o, o.flat[1:]
    np.take(a, [0]), m.take(i, 0), np.take(v, i * 3, mode="wrap"), np.take(v, i * 3, mode="clip")
    np.take_along_axis(m, m.argsort(1, stable=True), 1), np.take_along_axis(m, i[:, None], 0),
        np.take_along_axis(m, i, None)
    o = m.copy(); np.put(o, i, [1, 0]); o.put(0, 1); np.put_along_axis(o, i[:1, None], 0, 0); o
    o = m.copy(); np.putmask(o, p != 0, [1, 0]); np.place(o, m == 0, [0, 1]); o
    o = m.copy(); np.fill_diagonal(o, [1, 0]); o
    o = np.array(a); np.copyto(o, a * a, where=c); o ¦ o = m.copy(); o[:1].fill(1); o
    np.nonzero(t), v.nonzero(), np.argwhere(m), np.flatnonzero(a), np.where(m)
    np.where(c, a, b), np.where(a, r, a), np.where(c, 1, k)
    np.compress(v != 0, m, 0), m.compress([True]), np.extract(c, a), np.trim_zeros(v), np.trim_zeros(v, "b")
    np.select([c, a == 0], [a, b]), np.choose(c, [a, b]), (c * 5).choose([a, 1], mode="clip")
    np.piecewise(v, [v == 0, v == 1], [1, lambda x: x * x, 0])
    np.array_equal(a, b), np.array_equal(v, u), np.array_equal(a, a, True)
""")  # fmt: skip

ORDERING = _group(REAL, True, """
    np.sort(m), np.sort(a, None), np.argsort(m, 0, stable=True), v.argsort(kind="stable"), np.lexsort((v, w))
    np.argsort(np.tile(v, 9)), m.argsort(0), np.sort_complex(v)
    np.max(m, 1, None, True), m.max(0, None, True), max(v), sum(v)
    o = m.copy(); o.sort(0); o
    np.partition(v, k), np.argpartition(m, 0), v.argpartition(-1)
    o = v.copy(); o.partition(0); o
    np.searchsorted(np.sort(v), b), np.sort(v).searchsorted(r, "right"),
        np.searchsorted(v, u, sorter=np.argsort(v))
    np.digitize(a, [0, 1, 5]), np.digitize(a, np.arange(len(v) + 2)[::-1], right=True)
    np.unique(a), np.unique(a, True, True, True)
    np.unique(np.vstack([m[0], m[-1]]) == 0, True, True, True, axis=1), np.unique(m[:, [0, -1]] > 0, axis=0),
        np.unique(v, equal_nan=False)
    np.unique_all(c), np.unique_counts(v), np.unique_inverse(c), np.sort(np.unique_values(v))
    np.isin(a, u), np.isin(a, [0, 1], invert=True), np.union1d(v, u), np.setdiff1d(v, u), np.setxor1d(v, u)
    np.intersect1d(v, u, return_indices=True)
    np.max(a), np.amax(m, 0), t.max((0, 2), keepdims=True), np.ptp(v) ¦ np.min(a), np.amin(m, -1), t.min(1)
    np.max(m, 0, initial=1), np.min(a, initial=0, where=c), np.all(a), np.any(m, 1), a.all(where=c), a.any(),
        np.count_nonzero(t, (0, 1))
    np.argmax(a), np.argmin(m, 0), t.argmax(1, keepdims=True), a.argmin(keepdims=True)
    np.nanmax(m, 0), np.nanmin(a) ¦ np.nanargmax(m, 1), np.nanargmin(v)
    np.clip(a, 0, 2), a.clip(b), np.clip(a, None, r), np.clip(a, -300, k + 300), np.clip(a, min=1)
    np.isclose(a, b), np.allclose(a, a, equal_nan=True), np.isclose(a, r, atol=1)
    np.nan_to_num(a), np.nan_to_num(a, nan=r, posinf=1)
    np.isposinf(a), np.isneginf(a), np.fix(a), np.round(a) ¦ np.asarray_chkfinite(a)
    np.diff(v), np.diff(t, 2, 1), np.diff(v, prepend=k, append=u), np.ediff1d(m, v[:1], v)
    np.median(m, 0), np.median(a), np.median(t, (0, 2), keepdims=True), np.nanmedian(m, 1)
    np.packbits(m, 0), np.packbits(t, bitorder="little"),
        np.unpackbits(np.packbits(np.c_[m, v], 1), 1, count=k)
    np.bincount(abs(i)), np.bincount(np.r_[abs(i), 1], np.r_[v[i], 2], 6)
    v.view(f"u{v.itemsize}"), m.copy().view("u1")
""")  # fmt: skip

SUMS = _group("biufe", True, """
    np.sum(a), m.sum(0), np.sum(t, (0, 2), keepdims=True), np.sum(a, where=c, initial=1), np.prod(m, 1),
        v.prod()
    np.cumsum(a), m.cumsum(1), np.cumprod(v), m.cumprod(0), np.trace(m, k), t.trace(), np.linalg.trace(t)
    np.cumulative_sum(v, include_initial=True), np.cumulative_prod(m, axis=1, include_initial=True)
    np.nansum(m, 0), np.nanprod(v), np.nancumsum(a), np.nancumprod(m, 1)
    m @ p.T, v @ m, m.T @ w, v @ w, np.matmul(p[:, None], t), np.linalg.matmul(v, m)
    np.outer(a, u), np.linalg.outer(v, u), np.kron(m, v), np.convolve(v, u), np.convolve(v, u, "same"),
        np.convolve(v, u, "valid")
    [np.correlate(v, u, mode) for mode in ("full", "same", "valid")]
""") + _group("fe", True, """
    np.mean(a), m.mean(0), np.mean(t, (0, 2), keepdims=True), np.mean(a, where=c), np.nanmean(m, 1)
    np.var(a), m.var(0, ddof=1), np.std(t, (1, 2)), a.std(where=c), np.nanvar(m, 0, ddof=1), np.nanstd(v)
    np.quantile(v, 0.3), np.percentile(m, [10, 50], axis=0), np.nanquantile(m, 0.6, 1),
        np.nanpercentile(v, [0, 100])
    np.interp(a, [0, 1, 2], [3, -1, 2]), np.interp(r, np.arange(len(v)), v, left=9),
        np.interp(a, [5, 1], [0, 1], period=7)
    np.around(a, 1), a.round(-1), np.round(a, k), np.sinc(a), np.angle(a), np.linalg.norm(a)
""")  # fmt: skip

ARITHMETIC = _group("biufc", False, """
    np.mean(m, 0), np.var(t, (0, 1)), np.std(v, correction=1), np.sum(a, dtype=complex), np.round(a * 13, -1),
        np.angle(a, True)
    np.average(m, 0, abs(w) + 1), np.average(a, weights=abs(b) + 1, returned=True),
        np.average(m, 1, keepdims=True)
    np.cov(np.vstack([v, w])), np.cov(v, w, bias=True), np.cov(v),
        np.cov(v, w, fweights=np.arange(len(v)) + 1, aweights=np.arange(len(v)) + 2.0)
    np.corrcoef(v + np.arange(len(v)) * 20, w - np.arange(len(v)) * 20)
    np.dot(v, w), np.dot(m, t), m.T.dot(p), np.dot(a, r), np.inner(m, p), np.vdot(a, b),
        np.linalg.multi_dot([m, p.T, v])
    np.tensordot(m, t), np.tensordot(t, m, (0, 0)), np.linalg.tensordot(v, u, axes=0)
    np.vecdot(m, p), np.linalg.vecdot(m, p, axis=0), np.matvec(m.T, v), np.vecmat(v, m)
    np.einsum("ij,ij", m, p), np.einsum("ijk,ij->ik", t, m), np.einsum("i,j", v, u), np.einsum("ii", s),
        np.einsum("ba", m)
    np.einsum("...j,...j->...", m, p), np.einsum("ij,kj,k->i", m, p, w), np.einsum(t, [0, ...], v, [0]),
        np.einsum("ii->i", s)
    np.cross(np.resize(a, (2, 3)), np.resize(b, 3)), np.linalg.cross(np.resize(v, 3), np.resize(w, 3))
    np.gradient(m), np.gradient(v, r + 9)
    np.gradient(m, np.arange(len(v)) ** 2, axis=0, edge_order=2), np.gradient(v, edge_order=2)
    np.trapezoid(m, axis=0), np.trapezoid(v, w), np.trapezoid(v, dx=r)
    np.polyval([1, 2, 3], a), np.polyder(v), np.vander(v), np.vander(v, 2, True)
    np.polyint(v, 2), np.polyadd(v, u), np.polysub(u, v), np.polymul(v, u)
    np.poly1d([k, r, 1])(a), np.apply_over_axes(np.sum, t, (0, 2))
    np.apply_along_axis(np.cumsum, 0, t), np.apply_along_axis(lambda x: x.sum(), 1, m),
        np.vectorize(lambda x, y: x * y)(v, r)
    np.linalg.norm(m, axis=1), np.linalg.norm(v, 1), np.linalg.norm(v, np.inf), np.linalg.norm(m, 3, 0, True),
        np.linalg.vector_norm(t, ord=0)
    [np.linalg.norm(m, order) for order in ("fro", "nuc", 1, -1, 2, np.inf)],
        np.linalg.matrix_norm(t, keepdims=True)
    np.linalg.inv(s), np.linalg.det(s), np.linalg.slogdet(s), np.linalg.solve(s, v), np.linalg.solve(s, m),
        np.linalg.cond(s)
    np.linalg.cholesky(s), np.linalg.cholesky(s, upper=True), np.linalg.eigh(s), np.linalg.eigvalsh(s, "U")
    np.linalg.eig(s + 0j), np.linalg.eigvals(np.triu(s))
    np.linalg.matrix_power(s, 3), np.linalg.matrix_power(s, -1), np.linalg.matrix_power(s, 0)
    np.linalg.svd(m), np.linalg.svd(t, False), np.linalg.svdvals(m), np.linalg.qr(m),
        np.linalg.qr(m, "complete")
    np.linalg.pinv(s[:, 1:] * 1.0), np.linalg.lstsq(s[:, 1:], v), np.linalg.lstsq(s, m),
        np.linalg.matrix_rank(m), np.linalg.matrix_rank(t, 0.3)
    np.fft.fft(v), np.fft.ifft(m, 5, 0, "ortho"), np.fft.fft2(m), np.fft.ifft2(t),
        np.fft.fftn(t, (2, 3), (0, 2)), np.fft.ifftn(m, norm="forward")
    np.fft.rfft(v), np.fft.rfft(m, 6), np.fft.rfft2(m), np.fft.rfftn(t), np.fft.ihfft(v)
    np.fft.irfft(v), np.fft.irfft(m, 5), np.fft.irfft2(m), np.fft.irfftn(t, (2, 3), (0, 1)), np.fft.hfft(v, 4)
    np.fft.fftshift(m), np.fft.ifftshift(t, 1), np.fft.fftfreq(len(v), 0.1), np.fft.rfftfreq(len(v), r + 9)
""") + _group("iuf", False, """
    [np.quantile(m, [0, 0.3, 0.5, 1], 0, method=name, keepdims=True) for name in ("lower", "higher",
        "nearest", "midpoint", "inverted_cdf")]
    [np.quantile(v, [0, 0.3, 0.5, 0.625, 1], method=name) for name in ("closest_observation",
        "averaged_inverted_cdf")]
    np.quantile(v, [0, 0.4, 1], weights=np.arange(len(v)), method="inverted_cdf")
    np.i0(a), np.kaiser(len(v), r)
    [np.histogram(v, rule) for rule in ("auto", "fd", "rice", "scott", "sqrt", "sturges")]
    [np.quantile(a, 0.3, method=name) for name in ("hazen", "weibull", "median_unbiased", "normal_unbiased",
        "interpolated_inverted_cdf")], np.quantile(v, 1)
    np.histogram(a), np.histogram(v, 4, (0, 2), weights=w), np.histogram(v, [-9, 0, 1, 20], density=True),
        np.histogram_bin_edges(v, 2)
    np.histogram2d(v, w, 2), np.histogram2d(v, w, [2, 4], [[0, 4], [-4, 4]]),
        np.histogramdd(np.c_[v, w], [[0, 1, 3], [0, 2]], weights=v)
    np.arange(len(v)), np.arange(k, len(v), 2), np.arange(5, k, -1), np.arange(r, 4, 0.5),
        np.arange(len(v), dtype=v.dtype)
    np.linspace(0, r, len(v)), np.linspace(v, w, 3, False, axis=1), np.linspace(k, 9, len(v), retstep=True),
        np.linspace(0, 8, len(v), dtype=int)
    np.logspace(0, r, len(v), base=2), np.geomspace(1, abs(r) + 1, len(v))
    np.hanning(len(v)), np.hamming(len(v)), np.blackman(len(v)), np.bartlett(len(v))
    np.unwrap(m * 1.0), np.unwrap(v.astype(int), period=4)
    [np.pad(m, (1, 2), mode) for mode in ("maximum", "minimum", "mean", "median")],
        np.pad(v * 1.0, 2, "linear_ramp", end_values=1)
    np.polyfit(np.arange(len(v) + 3), np.r_[v, 1, 2, 3], 2) ¦ a.astype(str), a.astype(str).astype(float)
""")  # fmt: skip

_TESTS = "isalnum isalpha isdecimal isdigit islower isnumeric isspace istitle isupper"
_TEXT = """
    capitalize(x) lower(x) swapcase(x) title(x) upper(x) expandtabs(x,2) zfill(x,4) center(x,5) ljust(x,4,"*")
    rjust(x,abs(k)) count(x,"a") find(x,y) rfind(x,"a",1) index(x+"a","a") rindex(x+"a","a") endswith(x,y)
    startswith(x,"a",0,k) replace(x,"a","bb") lstrip(x) rstrip(x,"a") strip(x) str_len(x) multiply(x,2)
    add(x,y) partition(x,"a") rpartition(x,"a") equal(x,y) not_equal(x,y) less(x,y) less_equal(x,y)
    greater(x,y) greater_equal(x,y) encode(x)
"""
_CALLS = [*_TEXT.split(), *(f"{name}(x)" for name in _TESTS.split())]
STRINGS = [Case(f"np.strings.{call}, np.char.{call}", "i", False) for call in _CALLS] + _group("i", False, """
    np.strings.decode(np.strings.encode(x)), np.char.decode(np.char.encode(x, "utf-8")),
        np.strings.slice(x, 1, 3)
    np.strings.mod("%03d", v), np.char.mod("<%s>", x)
    np.sort(x), np.unique(x, return_inverse=True), np.isin(x, y), np.isin(x, ["a", "é"]),
        np.where(x == "a", y, "b"), x[i], np.concatenate([x, y])
""")  # fmt: skip

CASES = UFUNCS + OPERATORS + SHAPES + INDEXING + ORDERING + SUMS + ARITHMETIC + STRINGS
