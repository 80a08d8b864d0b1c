#!/bin/bash
# Usage: lint-python.sh [--fix]
#
# Checks all of the repository's Python. With --fix, it first formats it and mends what it can.
set -euo pipefail

cd "$(dirname "$0")/.."
export RUFF_NO_CACHE=true
ruff=$(scripts/python-tool.sh ruff 0.17.8)/ruff
if [ "${1:-}" = --fix ]; then
    "$ruff" check --quiet --fix-only
    "$ruff" format
fi
"$ruff" check
"$ruff" format --check

tools=$(clients/python/prepare.sh)
"$tools/python" -m mypy --strict --cache-dir "$tools/../mypy-cache-scripts" \
    scripts/lint-layers.py scripts/reference scripts/test_*.py
cd clients/python
"$tools/python" -m mypy --cache-dir "$tools/../mypy-cache"
