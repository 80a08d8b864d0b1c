#!/bin/bash
# Takes docs/guides/ui.png, of real VMs under a daemon of its own. Run make first.
set -euo pipefail

cd "$(dirname "$0")"
./install.sh
command -v pngquant >/dev/null || ../../../scripts/install-packages.sh pngquant
programs=${RAMET_TEST_PROGRAMS:-$PWD/../../../target/release}
unset RAMET_URL RAMET_API_KEY
RAMET_HOME=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet-picture.XXXXXX")
export PATH=$programs:$PATH RAMET_HOME
trap 'ramet shutdown || true; rm -rf "$RAMET_HOME"' EXIT

node picture.js "$RAMET_HOME/ui.png"
pngquant --force --strip --nofs --speed 1 --output ../../../docs/guides/ui.png 128 "$RAMET_HOME/ui.png"
