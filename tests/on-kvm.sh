#!/bin/bash
# Usage: on-kvm.sh COMMAND...
#
# As `ramet on-kvm`, but COMMAND runs as the caller, also in an emulated host, where it would be root.
set -euo pipefail

ramet=$(dirname "$0")/../target/release/ramet
# shellcheck disable=SC2016 # The inner shell expands them.
exec "$ramet" on-kvm -- sh -c 'group=$1; shift
    [ "$(id -u)" = "$0" ] || exec setpriv --reuid "$0" --regid "$group" --clear-groups "$@"
    exec "$@"' "$(id -u)" "$(id -g)" "$@"
