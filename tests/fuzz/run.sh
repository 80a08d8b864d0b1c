#!/bin/bash
# Usage: run.sh [TARGET]...
#        run.sh TARGET -- ARGUMENT...
#
# Builds the fuzzers, and runs those named, or all, for FUZZ_SECONDS each (default 600). With `--`,
# libFuzzer gets the arguments in place of the corpus: a file's absolute path runs that input alone.
set -euo pipefail

cd "$(dirname "$0")"
triple=x86_64-unknown-linux-gnu
mkdir -p ../../target/fuzz
work=$(realpath ../../target/fuzz)

# The flags of `cargo fuzz build --sanitizer none`. They replace those of .cargo/config.toml, as
# libFuzzer cannot be linked statically.
RUSTFLAGS="-C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=4 \
-C llvm-args=-sanitizer-coverage-inline-8bit-counters -C llvm-args=-sanitizer-coverage-pc-table \
-C llvm-args=-sanitizer-coverage-trace-compares -C llvm-args=-simplifycfg-branch-fold-threshold=0 \
-C codegen-units=1 --cfg fuzzing" \
    cargo build --release --target "$triple" --target-dir "$work"

# A fault that a fuzzer finds must do no harm: it has only a loopback of its own, and a read-only root.
# With no -max_len, an input is at most 4 KiB or as long as the longest seed.
fuzz() {
    local target=$1
    shift
    mkdir -p "$work/corpus/$target" "$work/found/$target"
    # shellcheck disable=SC2016
    RAMET_FUZZ_CORPUS="$work/corpus/$target" PATH="$PATH:/usr/sbin:/sbin" \
        unshare --map-root-user --net --mount sh -ec '
            ip link set lo up
            mount --bind "$0" "$0"
            mount -t tmpfs -o size=1g tmpfs /dev/shm
            mount -o remount,bind,ro /
            TMPDIR=/dev/shm exec "$@"' \
        "$work" "$work/$triple/release/$target" -artifact_prefix="$work/found/$target/" \
        -max_total_time="${FUZZ_SECONDS:-600}" -timeout=60 -rss_limit_mb=2048 \
        -print_final_stats=1 "$@"
}

if [ "${2:-}" = -- ]; then
    fuzz "$1" "${@:3}"
    exit
fi
if [ $# = 0 ]; then
    mapfile -t all < <(basename --suffix=.rs targets/*.rs)
    set -- "${all[@]}"
fi
failed=()
for target; do
    fuzz "$target" "$work/corpus/$target" || failed+=("$target")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "these failed, and their inputs are in $work/found: ${failed[*]}" >&2
    exit 1
fi
