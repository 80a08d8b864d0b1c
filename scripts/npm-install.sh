#!/bin/bash
# Usage: npm-install.sh FOLDER [OLDEST_NODE]
#
# Installs what FOLDER's package-lock.json names, unless its node_modules already holds just that.
set -euo pipefail

oldest=${2:-20}
if ! node -e "process.exit(parseInt(process.versions.node) >= $oldest ? 0 : 1)" 2>/dev/null || ! command -v npm >/dev/null; then
    echo "Node.js $oldest or later, with npm, is missing; install it from https://nodejs.org" >&2
    exit 1
fi

cd "$1"
exec 9<package-lock.json
flock 9
stamp=node_modules/.installed-$(cat package.json package-lock.json | sha256sum | cut -c -16)
if [ ! -e "$stamp" ]; then
    npm ci --ignore-scripts --prefer-offline >&2
    touch "$stamp"
fi
