# shellcheck shell=sh disable=SC2086
# Puts units to work whose files have just been written. Each argument is a list of units, in the
# order in which they start.
written=$1 enabled=$2 disabled=$3 lasting=$4
[ -d /run/systemd/system ] || { echo "services need systemd; use the image debian" >&2; exit 1; }

is_well() {
    case " $lasting " in
    *" $1 "*) systemctl -q is-active $1 && [ "$(systemctl show --value -p NRestarts $1)" = 0 ] ;;
    *) [ "$(systemctl show --value -p Result $1)" = success ] ;;
    esac
}

fail() {
    kill $journal || true
    journalctl --sync
    for unit in $written; do
        is_well $unit || systemctl status --no-pager --full --lines=0 $unit | head -n 3
    done
    for unit in $written; do
        is_well $unit || journalctl -q --no-pager --lines=20 --output=cat -u $unit
    done
    exit 1
}

systemctl daemon-reload
for unit in $written; do
    rm -f /var/lib/ramet/done/$unit
    systemctl cat $unit >/dev/null
done
systemctl reset-failed $written 2>/dev/null || true
[ -z "$disabled" ] || systemctl -q disable --no-reload --now $disabled
[ -z "$enabled" ] || systemctl -q enable $enabled

# shellcheck disable=SC2046
journalctl -q --follow --lines=all --since="@$(date +%s)" --output=cat $(printf ' -u %s' $written) &
journal=$!
{ systemctl try-restart $written && { [ -z "$enabled" ] || systemctl start $enabled; }; } &
starter=$!
trap 'kill $journal $starter 2>/dev/null || true' EXIT

# One unit may wait for ever on another that has failed.
while sleep 0.5; kill -0 $starter 2>/dev/null; do
    if systemctl -q is-failed $written; then fail; fi
done
wait $starter || fail
[ -z "$lasting" ] || sleep 1
for unit in $lasting; do
    is_well $unit || fail
done
