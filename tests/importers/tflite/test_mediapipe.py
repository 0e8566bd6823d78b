"""MediaPipe's ops that LiteRT lacks, against the geometry that they stand for."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from scipy.ndimage import map_coordinates

import asyncflow as af
from tests.importers.tflite.building import Numbers, one
from tests.importers.tflite.cases import Case

n = Numbers("mediapipe")


@pytest.fixture
def run(tmp_path):
    def run(name, *operands, options=None, **others):
        packed = options if isinstance(options, bytes) else bytes(flexbuffers.Dumps(options or {}))
        case = Case(name, one(f"CUSTOM:{name}", *operands, custom_options=packed, **others), "")
        fixed, dynamic = (case.run(tmp_path, dynamic, jit=False) for dynamic in (False, True))
        np.testing.assert_allclose(fixed, dynamic, atol=1e-6)
        return fixed[0] if len(fixed) == 1 else fixed

    return run


def bilinear(image, xs, ys):
    planes = [
        map_coordinates(plane, [ys, xs], order=1, mode="grid-constant") for plane in image.T.swapaxes(1, 2)
    ]
    return np.stack(planes, axis=-1)


def test_a_warp_samples_zeros_outside_the_image(run):
    images, warps = n.normal(2, 4, 5, 3), n.normal(2, 4, 5, 2, scale=3) + 2
    want = [bilinear(image, warp[..., 0], warp[..., 1]) for image, warp in zip(images, warps)]
    np.testing.assert_allclose(run("Resampler", images, warps), want, atol=1e-5)


def test_an_image_is_transformed_about_the_centres_of_its_pixels(run):
    image, matrix = n.normal(1, 6, 7, 2), np.eye(4, dtype=np.float32)[None]
    matrix[0, :2] = [[1.2, 0.4, 0, -0.7], [-0.3, 0.9, 0, 1.1]]
    ys, xs = np.mgrid[:4, :5] + 0.5
    xs, ys = np.tensordot(matrix[0, :2], [xs, ys, 0 * xs, 1 + 0 * xs], 1) - 0.5
    is_inside = (xs >= 0) & (xs <= 6) & (ys >= 0) & (ys <= 5)
    got = run("TransformTensorBilinear", image, matrix, options={"output_height": 4, "output_width": 5})
    assert 0 < is_inside.mean() < 1
    np.testing.assert_allclose(got[0], bilinear(image[0], xs, ys) * is_inside[..., None], atol=1e-5)


def test_a_crops_matrix_takes_its_corners_to_those_of_the_turned_box(run):
    cos, sin = np.cos(0.5), np.sin(0.5)
    corners = np.array([[-3, -1], [3, -1], [3, 1], [-3, 1], [40, 40]]) @ [[cos, sin], [-sin, cos]] + [10, 20]
    landmarks = np.float32(np.pad(corners, [(0, 0), (0, 1)], constant_values=7))[None]
    options = {
        "left_rotation_idx": 0, "right_rotation_idx": 1, "target_rotation_radians": 0.0, "scale_x": 1.0,
        "scale_y": 2.0, "output_width": 12, "output_height": 8, "subset_idxs": [0, 1, 2, 3],
    }  # fmt: skip
    matrix = run("Landmarks2TransformMatrix", landmarks, options=options)
    in_crop = np.float32([[[0, 2, 7], [12, 2, 7], [12, 6, 7], [0, 6, 7]]])
    np.testing.assert_allclose(run("TransformLandmarks", in_crop, matrix), landmarks[:, :4], atol=1e-4)


def test_a_place_counts_within_its_window_padding_included(run):
    x = np.float32([[1, 5, 2], [5, 0, 9], [-1, -2, -3]]).reshape(1, 3, 3, 1)
    options = struct.pack("<6I", 1, 2, 2, 2, 2, 0)
    best, places = run("MaxPoolingWithArgmax2D", x, options=options, out=["float32"] * 2)
    assert best.ravel().tolist() == [5, 9, -1, -3]
    np.testing.assert_allclose(places.ravel(), [1.1, 2.1, 0.1, 0.1])


def test_the_first_version_of_a_transform_is_refused_and_not_called_damaged(run):
    with pytest.raises(af.UnsupportedError, match="first version"):
        run("TransformLandmarks", n.normal(1, 1, 4, 3), n.normal(1, 1, 4, 4))
