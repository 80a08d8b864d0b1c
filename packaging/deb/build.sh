#!/bin/bash
# Usage: build.sh BUILT DIRECTORY
#
# Packs the programs, guest/ and ui/ that make left in BUILT as a .deb in DIRECTORY, and prints its path.
# It needs no root. DEBFULLNAME and DEBEMAIL name the package's maintainer.
set -euo pipefail
umask 022

built=$(realpath "$1")
out=$(realpath -m "$2")
here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../.."
command -v dpkg-deb >/dev/null || { echo "cannot build the package: dpkg-deb is not installed" >&2; exit 1; }

mkdir -p "$out"
root=$(mktemp -d "$out/deb.XXXXXX")
trap 'rm -rf "$root"' EXIT
guest=$root/usr/lib/ramet/guest share=$root/usr/share
mkdir -p "$root/DEBIAN" "$root/usr/bin" "$guest" "$share/doc/ramet"

# MODE SOURCE PATH
put() { install -D -m "$1" "$2" "$root/$3"; }

for program in ramet ramet-vmm ramet-fetch; do
    strip -o "$root/usr/bin/$program" "$built/$program"
done
# The daemon tells one version of a part from another by its length and time, so the times are kept.
cp --preserve=timestamps "$built"/guest/{vmlinux,bzImage,initrd,lent-*.tar} "$guest"
# clients/cli/src/daemon/packed.rs unpacks it.
tar --create --sparse --owner=0 --group=0 --file "$guest/images.tar" -C "$built/guest" default.img default-small.img
cp -r "$built/ui" "$root/usr/lib/ramet"

put 644 "$here/ramet.service" usr/lib/systemd/system/ramet.service
put 644 "$here/ramet.preset" usr/lib/systemd/system-preset/80-ramet.preset

"$built/ramet" man-pages "$share/man/man1"
gzip -9n "$share"/man/man1/*
for pair in bash:bash-completion/completions/ramet zsh:zsh/vendor-completions/_ramet fish:fish/vendor_completions.d/ramet.fish; do
    "$built/ramet" completions "${pair%%:*}" | put 644 /dev/stdin "usr/share/${pair#*:}"
done
cp -r --parents {README,ARCHITECTURE,CHANGELOG,CONTRIBUTING,SECURITY}.md LICENSE docs \
    {tests/fuzz,tests/releases,clients/python,clients/typescript}/README.md "$share/doc/ramet"
"$here/copyright.sh" "$share/doc/ramet"

chmod -R u=rwX,go=rX "$root"
chmod 444 "$guest"/*
# It is the place for a bucket's credentials.
put 600 "$here/default" etc/default/ramet
echo /etc/default/ramet >"$root/DEBIAN/conffiles"
for script in postinst prerm postrm; do
    put 755 "$here/$script.sh" "DEBIAN/$script"
done
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2) >"$root/DEBIAN/md5sums"

version=$("$built/ramet" --version)
# Debian sorts a pre-release before its release only with a tilde.
version=$(tr - '~' <<<"${version#ramet }")
control=$(<"$here/control")
control=${control/@VERSION@/"$version"}
control=${control/@MAINTAINER@/"${DEBFULLNAME:-Ramet} <${DEBEMAIL:-root@localhost}>"}
control=${control/@SIZE@/$(du -sk --apparent-size "$root" | cut -f 1)}
echo "$control" >"$root/DEBIAN/control"

# Every dpkg reads gzip, and xz takes ten times as long. SOURCE_DATE_EPOCH would replace the parts' times.
package=$out/ramet_${version}_amd64.deb
env -u SOURCE_DATE_EPOCH dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$package" >/dev/null
echo "$package"
