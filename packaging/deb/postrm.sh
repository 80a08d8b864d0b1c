#!/bin/sh
# Even a purge keeps /var/lib/ramet, which holds the VMs, and the user who owns them.
set -e

if [ "$1" = purge ]; then
    rm -rf /var/cache/ramet /etc/systemd/system/multi-user.target.wants/ramet.service
    if [ -d /var/lib/ramet ]; then echo "Ramet's VMs are kept in /var/lib/ramet."; fi
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
