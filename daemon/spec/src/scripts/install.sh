# shellcheck shell=sh
# Installs the packages that are its arguments.
command -v apt-get >/dev/null || { echo "this image has no apt; use the image debian" >&2; exit 1; }
export DEBIAN_FRONTEND=noninteractive
apt-get -q update
apt-get -q -y --no-install-recommends -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 \
    -o Dpkg::Options::=--force-confold install "$@"
apt-get clean
