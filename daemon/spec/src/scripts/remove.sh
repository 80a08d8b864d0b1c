# shellcheck shell=sh
# Stops a unit and deletes its file.
unit=$1 file=$2
[ -f "$file" ] || { echo "there is no $file" >&2; exit 4; }
systemctl -q disable --no-reload --now "$unit"
rm -rf "$file" "$file.d" "/var/lib/ramet/done/$unit"
systemctl daemon-reload
systemctl reset-failed "$unit" 2>/dev/null || true
