#!/bin/bash
# The web page, in Chromium.
set -euo pipefail

./install.sh
files=(sign-in.test.js tree.test.js guests.test.js)
if [ -n "${RAMET_TEST_ALL:-}" ]; then files+=(restart.test.js); fi
for file in "${files[@]}"; do node "$file"; done
