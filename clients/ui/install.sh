#!/bin/bash
# Installs what building the page needs. Debian 12's Node.js will do.
set -euo pipefail

cd "$(dirname "$0")"
command -v node >/dev/null || ../../scripts/install-packages.sh nodejs
command -v npm >/dev/null || ../../scripts/install-packages.sh npm
../../scripts/npm-install.sh . 18
