#!/bin/bash
# Prints the path of SeaweedFS, the S3 server of the tests. Debian has no package of it, so one that
# is not on the PATH is installed from conda-forge in the user's cache.
set -euo pipefail

version=4.18
prefix=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}/seaweedfs-$version

command -v weed && exit
if [ ! -x "$prefix/bin/weed" ]; then
    installer=$(type -P micromamba mamba conda | sed -n 1p) || true
    if [ -z "$installer" ]; then
        echo "The tests of buckets need SeaweedFS: put weed on the PATH, or install micromamba or conda." >&2
        exit 1
    fi
    rm -rf "$prefix"
    "$installer" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "seaweedfs=$version" >&2
fi
echo "$prefix/bin/weed"
