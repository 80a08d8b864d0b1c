#!/bin/bash
# Runs the tests that need no daemon. Its arguments go to pytest.
set -euo pipefail

cd "$(dirname "$0")"
tools=$(./prepare.sh)
exec "$tools/python" -m pytest -q "$@"
