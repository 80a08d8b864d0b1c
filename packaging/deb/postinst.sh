#!/bin/sh
# Makes the service's user. Neither enables the service nor starts one that is not running.
set -e

[ "$1" = configure ] || exit 0

getent group kvm >/dev/null || groupadd --system kvm
if ! getent passwd ramet >/dev/null; then
    getent group ramet >/dev/null || groupadd --system ramet
    # The debian image is made in a user namespace, which needs these ids. An older useradd lacks the flag.
    subordinate=$(useradd --help | grep -o -e --add-subids-for-system) || true
    useradd --system ${subordinate:+"$subordinate"} --gid ramet --groups kvm --shell /usr/sbin/nologin \
        --home-dir /var/lib/ramet --no-create-home --comment 'Ramet daemon' ramet
fi
# The service would make them, but `ramet doctor` may come first.
for directory in /var/lib/ramet /var/cache/ramet; do
    [ -e "$directory" ] || install --directory --owner ramet --group ramet --mode 700 "$directory"
done

if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    if [ -n "$2" ] && systemctl --quiet is-active ramet.service; then
        if dpkg --compare-versions "$2" gt 0.1.0; then
            # The old daemon suspends the VMs, and the new one resumes them.
            deb-systemd-invoke restart ramet.service || true
        else
            # That daemon would copy all their memory at once, and the kernel would kill some for it.
            echo "ramet.service still runs $2. Restart it as /usr/share/doc/ramet/CHANGELOG.md says." >&2
        fi
    fi
fi
