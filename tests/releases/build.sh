#!/bin/bash
# Usage: build.sh DIRECTORY
#
# Builds each release from its commit, once, in the user's cache. DIRECTORY/VERSION links to its programs.
set -euo pipefail

mkdir -p "$1"
links=$(realpath "$1")
cd "$(dirname "$0")/../.."
for file in tests/releases/*/commit; do
    commit=$(<"$file")
    programs=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}/release-$commit
    if [ ! -d "$programs" ]; then
        mkdir -p "$programs.source"
        git archive "$commit" | tar --extract --touch --directory "$programs.source"
        make --directory "$programs.source"
        built=$programs.source/target/x86_64-unknown-linux-gnu/release
        mkdir -p "$programs.source/kept"
        mv "$built"/{ramet,ramet-vmm,ramet-fetch,guest} "$programs.source/kept"
        mv "$programs.source/kept" "$programs"
        rm -rf "$programs.source"
    fi
    ln -sfn "$programs" "$links/$(basename "$(dirname "$file")")"
done
