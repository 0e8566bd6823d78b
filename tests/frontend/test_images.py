"""`af.decode_image`, against Pillow."""

import io

import numpy as np
import pytest
from PIL import Image

import asyncflow as af
from asyncflow.frontend.interface import Interface
from asyncflow.ops.models import photos
from tests.bytecode.programs import HOME

PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)


def file(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def decoding(size=None):
    return af.function(lambda data: af.decode_image(data, size)).trace(af.Spec(["n"], "string"))


def test_files_of_any_format_and_size_are_resized_as_pillow_does():
    image = Image.fromarray(PIXELS)
    kinds = [("JPEG", "RGB"), ("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "1")]
    kinds += [("GIF", "P"), ("BMP", "RGB"), ("WEBP", "RGB"), ("TIFF", "RGB")]
    files = [
        file(image.resize((9 + at, 30)).convert(mode), format) for at, (format, mode) in enumerate(kinds)
    ]
    expected = [Image.open(io.BytesIO(each)).convert("RGB").resize((7, 5), Image.BILINEAR) for each in files]
    f = decoding((5, 7))
    np.testing.assert_array_equal(f(files), np.array(expected), strict=True)
    np.testing.assert_array_equal(af.decode_image(files, size=(5, 7)), np.array(expected), strict=True)
    assert f(np.array([], object)).shape == (0, 5, 7, 3)
    assert Interface(f).why_not_per_row is None


@pytest.mark.parametrize(("tag", "turns"), [(1, 0), (3, 2), (6, 3), (8, 1)])
def test_a_picture_is_turned_upright(tag, turns):
    (exif := Image.Exif())[0x0112] = tag
    np.testing.assert_array_equal(
        decoding()([file(Image.fromarray(PIXELS), exif=exif)])[0], np.rot90(PIXELS, turns)
    )


def test_sixteen_bits_are_scaled_not_clipped():
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(decoding()([file(deep)])[0], PIXELS[..., [0, 0, 0]])


def test_bad_files_and_sizes_get_clear_errors(monkeypatch):
    good, f = file(Image.fromarray(PIXELS)), decoding()
    assert "decode_photos" in Interface(f).why_not_per_row
    cases = [
        (b"<html>", "not an image"),
        (good[:200], "truncated"),
        (file(Image.new("L", (3, 3))), "give size="),
    ]
    for other, message in [*cases, (file(Image.new("1", (9000, 9000))), "the limit is 67,108,864")]:
        with pytest.raises(af.OpError, match=message):
            f([good, other])
    monkeypatch.setattr(photos, "MAX_TOTAL_PIXELS", 500)
    with pytest.raises(af.OpError, match="pixels in all"):
        f([good] * 3)
    for size in (224, (0, 5), (1, 2, 3)):
        with pytest.raises(af.Error, match="height, width"):
            decoding(size)


def test_a_frozen_file_gives_the_same_answers():
    image = Image.fromarray(PIXELS)
    whole, small = af.load(HOME / "v1" / "photos.afb")["main"]([file(image)])
    np.testing.assert_array_equal(whole[0], PIXELS)
    np.testing.assert_array_equal(small[0], image.resize((7, 5), Image.BILINEAR))
