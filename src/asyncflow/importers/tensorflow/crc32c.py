"""The checksum of TensorFlow's checkpoints and record files."""

import google_crc32c


def masked_crc32c(data: bytes) -> int:
    """The checksum as it is stored: rotated and offset, so that data may hold checksums of its own."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
