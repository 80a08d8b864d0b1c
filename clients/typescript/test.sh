#!/bin/bash
# Tests the built package against loopback servers, with no daemon.
set -euo pipefail

cd "$(dirname "$0")"
../../scripts/npm-install.sh .
node build.mjs
node --test --test-reporter=spec test/*.test.mjs
