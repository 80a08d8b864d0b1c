#!/bin/bash
# Usage: record.sh
#
# Makes the folder of the release that HEAD is, from the programs that `make` has built of it.
set -euo pipefail

cd "$(dirname "$0")"
PATH=$(realpath ../../target/release):$PATH
version=$(ramet --version)
out=$PWD/${version#ramet }
mkdir "$out"

# shellcheck disable=SC2016 # The inner shell expands them.
env -u RAMET_URL -u RAMET_API_KEY ramet on-kvm --write "$out" -- bash -euo pipefail -c '
    RAMET_HOME=$(mktemp -d)
    export RAMET_HOME
    ./write.sh "$0"
    cd "$RAMET_HOME"
    find vms snapshots -name "*.layer" -printf "%s %p\n" | sort -k 2 >"$0/layers"
    mkdir "$0/home"
    cp --parents --no-preserve=mode ramet.db* {vms,snapshots}/*/manifest "$0/home"
    rm -r "$RAMET_HOME"' "$out"
rm "$out/kept.ramet"
git rev-parse HEAD >"$out/commit"
