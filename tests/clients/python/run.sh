#!/bin/bash
# Builds the Python SDK, installs it in an empty environment, and there runs its README and the tests here.
# Its arguments go to pytest.
set -euo pipefail

cd "$(dirname "$0")"
sdk=$PWD/../../../clients/python
tools=$("$sdk/prepare.sh")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1

# The wheel is made from the sdist. An isolated build also shows that the package names what its build needs.
isolation=(--no-isolation)
if [ -n "${RAMET_TEST_ALL:-}" ]; then isolation=(); fi
"$tools/python" -m build -qq "${isolation[@]}" --outdir "$scratch/dist" "$sdk" >/dev/null
"$tools/python" -m venv --without-pip "$scratch/venv"
python=$scratch/venv/bin/python
pip_install() { "$tools/python" -m pip --python "$python" install --quiet --no-compile "$@"; }
pip_install "$scratch"/dist/ramet-*.whl

awk '/^```/ { inside = $0 == "```python"; next } inside' "$sdk/README.md" >"$scratch/readme.py"
grep -q 'ramet.close()' "$scratch/readme.py"
(cd "$scratch" && env -u RAMET_URL -u RAMET_API_KEY timeout 1800 "$python" readme.py)
if [ -n "${RAMET_TEST_ALL:-}" ]; then
    (cd "$scratch" && "$tools/python" -m mypy --strict --python-executable "$python" readme.py)
fi

pip_install --constraint "$sdk/requirements-dev.txt" pytest
PYTHONPATH=$sdk/tests timeout 3600 "$python" -m pytest -q -p no:cacheprovider --durations=5 "$@"
