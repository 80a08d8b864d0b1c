#!/bin/bash
# Checks the manifests against the schemas of the oldest and the newest Kubernetes that they are for.
set -euo pipefail

cd "$(dirname "$0")/.."
tools=$(scripts/python-tool.sh kubernetes-validate 1.37.0)
# It only warns of a kind or an API version that it has no schema for, so any output is a failure.
if ! faults=$("$tools/kubernetes-validate" --strict --quiet -k 1.30 -k 1.37 packaging/kubernetes/*.yaml) ||
    [ -n "$faults" ]; then
    echo "$faults" >&2
    exit 1
fi
