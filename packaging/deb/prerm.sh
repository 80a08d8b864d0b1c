#!/bin/sh
# Suspends the VMs while their programs are still there.
set -e

if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    deb-systemd-invoke stop ramet.service || true
fi
