#!/bin/sh
# Runs pytest on Debian's AArch64 Python, under QEMU: under_qemu.sh [PYTEST'S ARGUMENTS]
# It needs Debian 12 with qemu-user, and installs nothing outside $SYSROOT. QEMU_CPU chooses the processor.
set -eu
root=${SYSROOT:-$PWD/build/aarch64}
if [ ! -e "$root/stamp" ]; then
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    touch "$root/apt/status"
    apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State=$root/apt
        -o Dir::State::status=$root/apt/status -o Dir::Cache=$root/apt -o Debug::NoLocking=1"
    $apt update
    $apt install --yes --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    "${PYTHON:-python3}" -m pip install --quiet --constraint constraints.txt --target "$root/packages" \
        --python-version 3.11 --only-binary :all: --platform manylinux_2_28_aarch64 \
        --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        cityhash click google-re2 hypothesis llvmlite ml_dtypes mmh3 msgpack numpy onnx outcome psutil \
        pytest pytest-trio trio
    touch "$root/stamp"
fi
export QEMU_CPU="${QEMU_CPU:-neoverse-n1}" PYTHONPATH="$PWD/src:$PWD:$root/packages" PYTHONHOME="$root/usr"
exec qemu-aarch64 -L "$root" "$root/usr/bin/python3.11" -m pytest "$@"
