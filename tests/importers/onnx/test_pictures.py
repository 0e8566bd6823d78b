"""`ImageDecoder`, beyond the standard's own cases."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import asyncflow as af

# An `ImageDecoder` that gives BGR, as it was first saved. It is never written again.
FROZEN = Path(__file__).with_name("image_decoder.afb")


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG2000", "PPM"])
def test_a_stored_decoder_reads_each_format(format):
    pixels, file = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    got = af.load(FROZEN, jit=False)["main"](np.frombuffer(file.getvalue(), np.uint8))["image"]
    np.testing.assert_array_equal(got, pixels[..., ::-1], strict=True)


def test_bytes_that_are_no_image_are_an_error_that_names_the_node():
    with pytest.raises(af.OpError, match=r"ImageDecoder image.*not an image in JPEG, PNG"):
        af.load(FROZEN, jit=False)["main"](np.zeros(9, np.uint8))
