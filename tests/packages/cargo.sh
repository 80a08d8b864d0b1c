#!/bin/bash
# Installs the last commit with `cargo install --git` from a clone, deletes every copy of that source,
# and runs VMs. The kernel is found in a cache, and the other parts are built on first use.
set -euo pipefail

fail() {
    echo "failed: $*" >&2
    exit 1
}

cd "$(dirname "$0")/../.."
work=$(mktemp -d /var/tmp/ramet-cargo.XXXXXX)
clone=$work/ramet-${work##*.}
delete_source() {
    rm -rf "$clone"
    find "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts} -maxdepth 1 -iname "${clone##*/}-*" -exec rm -rf {} +
}
trap 'delete_source || true; rm -rf "$work"' EXIT

git init --quiet "$clone"
git -C "$clone" pull --quiet "$PWD" HEAD
# A later run builds only Ramet's own crates again.
export RAMET_BUILD_DIR=$PWD/target/install
(cd "$work" && env -u CARGO_TARGET_DIR cargo install --quiet --git "file://$clone" --root "$work" ramet)
for program in ramet ramet-vmm ramet-guest ramet-fetch; do
    [ "$RAMET_BUILD_DIR/x86_64-unknown-linux-gnu/release/$program" -nt "$clone/.git/HEAD" ] ||
        fail "$program is left from an earlier build"
done
delete_source

mkdir "$work/cache"
cp -r "$(guest-kernel/build.sh)" "$work/cache"
install -m 755 tests/packages/lifecycle.sh "$work"
unset RAMET_URL RAMET_API_KEY RAMET_GUEST_DIR RAMET_UI_DIR
export RAMET_CACHE=$work/cache RAMET_HOME=$work/data

listed=$(cargo install --list --root "$work" | sed -n 's/^ramet v\([^ ]*\) .*/\1/p')
[ "$("$work/bin/ramet" --version)" = "ramet $listed" ] || fail "packaging/cargo has another version, $listed"
! compgen -G "$RAMET_CACHE/installed-*/bin/guest" || fail "--version built the guest's parts"
PATH=$work/bin:$PATH tests/packages/apart.sh timeout 900 "$work/lifecycle.sh"
