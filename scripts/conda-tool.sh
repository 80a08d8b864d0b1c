#!/bin/bash
# Usage: conda-tool.sh PACKAGE VERSION PROGRAM
#
# Prints the path of a program that Debian has no package of. One that is not on the PATH is installed
# from conda-forge in the user's cache.
set -euo pipefail

prefix=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}/$1-$2

command -v "$3" && exit
if [ ! -x "$prefix/bin/$3" ]; then
    installer=$(type -P micromamba mamba conda | sed -n 1p) || true
    if [ -z "$installer" ]; then
        echo "$1 is missing: put $3 on the PATH, or install micromamba or conda." >&2
        exit 1
    fi
    rm -rf "$prefix"
    "$installer" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$1=$2" >&2
fi
echo "$prefix/bin/$3"
