#!/bin/bash
# Installs Playwright, and a Chromium if there is none on the PATH.
set -euo pipefail

cd "$(dirname "$0")"
command -v chromium >/dev/null || command -v chromium-browser >/dev/null || ../../../scripts/install-packages.sh chromium
../../../scripts/npm-install.sh . 18
