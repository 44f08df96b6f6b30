# Sourced by the other scripts: goes to the repository's root, brings .venv up to date, and puts it on the path.
set -eu
cd "$(dirname "$0")/.."

# The package is installed in place, so only what is compiled or declares requirements calls for a new install.
compiled=$(find cudaep -name '*.pyx' -o -name '*.pxd' | sort)
state="${CUDAEP_CUDA:-} $(cat pyproject.toml setup.py $compiled | cksum)"
if [ "$(cat .venv/installed 2>/dev/null)" != "$state" ]; then
    echo "Setting up .venv. The first time, this downloads the CUDA libraries and takes a few minutes." >&2
    [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check --no-compile --editable '.[test,dev]'
    echo "$state" > .venv/installed
fi
PATH="$PWD/.venv/bin:$PATH"
