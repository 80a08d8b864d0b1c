#!/bin/bash
# Builds the guest's parts and the web page beside the programs that src/main.rs has unpacked, in bin/.
# The kernel and the images are taken from the cache if it has them.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
exec 9>"$root/parts.lock"
flock 9
[ ! -d "$root/bin/guest" ] || exit 0

echo "ramet: preparing the guest's kernel and images, once"
"$root/scripts/install-packages.sh"
draft=$root/bin/guest.partial
rm -rf "$draft"
"$root/guest-agent/build.sh" "$root/bin/ramet-guest" "$draft"
kernel=$("$root/guest-kernel/build.sh")
install -m 444 "$kernel"/{bzImage,vmlinux} "$draft"

"$root/clients/ui/build.sh" "$root/bin/ui" >/dev/null ||
    echo "ramet: going on without the web page; to try again, run $root/clients/ui/build.sh $root/bin/ui"
rm -rf "$root/clients/ui/node_modules"
sync --file-system "$draft"
mv -T "$draft" "$root/bin/guest"
