#!/usr/bin/env bash
# Unpacks an AArch64 Python and the packages that Plait needs into a folder, for qemu-user.
# It installs nothing in the system. Usage: fetch_arm64.sh FOLDER PYTHON
set -euo pipefail
if ! command -v qemu-aarch64 >/dev/null || ! command -v apt-get >/dev/null; then
    echo "This needs Debian 12, and its emulator: run \`apt-get install qemu-user\`" >&2
    exit 1
fi
rm -rf "$1"
mkdir -p "$1"/apt/{lists,archives}/partial
root=$(realpath "$1")

# With an empty state of its own, apt fetches all that the packages depend on.
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$root/apt" -o "Dir::State::status=$root/apt/status" -o "Dir::Cache=$root/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"

# Both sides must be of the same versions, since they exchange pickles.
"$2" -m pip freeze --exclude-editable >"$root/versions.txt"
"$2" -m pip install --quiet --no-compile --no-warn-conflicts --target "$root/site" \
    --python-version 3.11 --only-binary :all: --platform manylinux2014_aarch64 \
    --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
    --constraint <(grep == "$root/versions.txt") \
    filelock llvmlite numpy onnx platformdirs psutil xxhash
