#!/usr/bin/env bash
# Unpacks a Windows Python and the packages that Plait needs into a folder, for Wine, and writes
# FOLDER/python, which runs it from the root of a clone. It installs nothing in the system.
# Usage: fetch_windows.sh FOLDER PYTHON
set -euo pipefail
if ! command -v wine >/dev/null || ! command -v micromamba >/dev/null; then
    echo "This needs micromamba, and Wine: run \`apt-get install wine wine64\`" >&2
    exit 1
fi
rm -rf "$1"
mkdir -p "$1"
root=$(realpath "$1")
project=$(realpath "$(dirname "$0")/..")

micromamba create --quiet --yes --root-prefix "$root/mamba" --prefix "$root/env" \
    --platform win-64 --override-channels --channel conda-forge --no-pyc python=3.11
rm -r "$root/mamba"

# In the versions that the other tests use. pip reads markers as this system would, and so leaves
# out colorama and tzdata.
"$2" -m pip freeze --exclude-editable >"$root/versions.txt"
"$2" -m pip install --quiet --no-compile --no-warn-conflicts --target "$root/env/Lib/site-packages" \
    --python-version 3.11 --only-binary :all: --platform win_amd64 \
    --constraint <(grep == "$root/versions.txt") \
    --requirement <("$2" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' <"$project/pyproject.toml") \
    colorama tzdata hypothesis onnxruntime pytest pytest-xdist gguf

# Rust's libraries take random bytes from a DLL that Wine 8 lacks. This one has no code, and only
# forwards the call to RtlGenRandom, which takes the same arguments.
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$root/random.def"
ld -m i386pep --shared --entry 0 -o "$root/env/bcryptprimitives.dll" "$root/random.def"

cat >"$root/python" <<END
#!/usr/bin/env bash
export WINEPREFIX="$root/wine" WINEDEBUG=\${WINEDEBUG:--all}
# Microsoft's own C library, which comes with Python. Wine need not offer .NET, a browser, menus
# or a debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
export WINEPATH="Z:$root/env;Z:$root/env/Library/bin" PYTHONPATH="Z:\$PWD/src;Z:\$PWD"
# Wine 8 claims to make symbolic links, but makes none. Most users of Windows may make none either.
export HF_HUB_DISABLE_SYMLINKS=1
# A socket's timeout overflows on Windows past 24 days.
if ((\${HF_HUB_ETAG_TIMEOUT:-0} > 2000000)); then HF_HUB_ETAG_TIMEOUT=2000000; fi
# Through pipes, since Wine gives Python no usable handle for a file.
set -o pipefail
{ wine "$root/env/python.exe" "\$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat
END
chmod +x "$root/python"
"$root/python" -c "import llvmlite.binding, tokenizers"
