#!/bin/bash
# Writes the generated modules, and prints the directory of a Python that has the SDK's dependencies and tools.
# PYTHON chooses the interpreter.
set -euo pipefail

cd "$(dirname "$0")"
python=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ramet
key=$({ "$python" -VV && cat requirements-dev.txt codegen/requirements.txt; } | sha256sum | cut -c-16)
venv=$cache/python-sdk-$key
mkdir -p "$cache"
exec 9>"$venv.lock"
flock 9
if [ ! -e "$venv/ready" ]; then
    "$python" -c 'import ensurepip' 2>/dev/null || ../../scripts/install-packages.sh python3-venv >&2
    "$python" -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        -r requirements-dev.txt -r codegen/requirements.txt >&2
    touch "$venv/ready"
fi
"$venv/bin/python" -c 'import codegen; codegen.generate()' >&2
echo "$venv/bin"
