#!/bin/bash
# Usage: apart.sh COMMAND...
#
# Runs COMMAND with an empty directory in the place of the checkout.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/../..")
cd /
namespaces=(--mount)
[ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)
if ! unshare "${namespaces[@]}" true 2>/dev/null; then
    echo "This host gives no mount namespace, so the checkout stays in reach." >&2
    exec "$@"
fi
# shellcheck disable=SC2016 # The inner shell expands them.
exec unshare "${namespaces[@]}" sh -c 'mount -t tmpfs -o ro empty "$0" && exec "$@"' "$checkout" "$@"
