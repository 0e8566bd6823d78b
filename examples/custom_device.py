"""Adds a device and an op: `python examples/custom_device.py`.

The device is a toy with a memory of its own, which multiplies matrices and adds. Its every other op, and the
custom one, runs on the host, and asyncflow puts in the copies.
"""

import threading

import numpy as np

import asyncflow as af


class SlateStream(af.Stream):
    """Does its work at once, so every event is already set. A buffer is a nested list."""

    def upload(self, array):
        return array.tolist()

    def download(self, buffer, array):
        array[...] = np.reshape(buffer, array.shape)

    def record(self):
        event = threading.Event()
        event.set()
        return event

    def wait(self, event):
        pass


class Slate(af.Device, kind="slate"):
    launches = 0

    def stream(self):
        return SlateStream()

    def holds(self, dtype):
        return dtype == np.float64

    def kernel(self, op, attributes, dtypes):
        compute = {"matmul": np.matmul, "add": np.add}.get(op)
        if compute is None:
            return None

        def launch(stream, operands, result_types):
            Slate.launches += 1
            return [compute(*operands).tolist()]

        return launch


@af.op(returns=lambda x: x, per_row=True)
def ranks(x):
    """Each row's elements, replaced by their places in it."""
    return x.argsort(axis=1).argsort(axis=1).astype(x.dtype)


WEIGHTS = np.random.default_rng(0).standard_normal((3, 3))


def model(x):
    hidden = np.tanh(x @ WEIGHTS + 1)
    return ranks(hidden) @ WEIGHTS


def main():
    x = np.linspace(-1, 1, 6).reshape(2, 3)
    result = af.function(model, device="slate:0")(x)
    np.testing.assert_allclose(result, af.function(model)(x))
    print("devices:", ", ".join(af.devices()))
    print(f"{Slate.launches} kernels ran on slate:0, and gave the host's answer")


if __name__ == "__main__":
    main()
