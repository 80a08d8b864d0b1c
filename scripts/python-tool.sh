#!/bin/bash
# Usage: python-tool.sh NAME VERSION
#
# Prints the directory of a program from PyPI, which is installed in the user's cache if it is lacking.
set -euo pipefail

venv=${XDG_CACHE_HOME:-$HOME/.cache}/ramet/$1-$2
if [ ! -x "$venv/bin/$1" ]; then
    python3 -c 'import ensurepip' 2>/dev/null || "$(dirname "$0")/install-packages.sh" python3-venv >&2
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check "$1==$2" >&2
fi
echo "$venv/bin"
