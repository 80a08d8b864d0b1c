#!/bin/bash
# E2B's packages for npm and PyPI, unchanged.
set -euo pipefail

cd "$(dirname "$0")"
../../../scripts/npm-install.sh .
venv=${XDG_CACHE_HOME:-$HOME/.cache}/ramet/e2b-tests-$(sha256sum <requirements.txt | cut -c -16)
if [ ! -e "$venv/installed" ]; then
    python3 -c 'import ensurepip' 2>/dev/null || ../../../scripts/install-packages.sh python3-venv
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement requirements.txt
    touch "$venv/installed"
fi

# Without both URLs, the packages would call E2B's own hosts.
export E2B_API_URL=${RAMET_URL:?} E2B_SANDBOX_URL=$RAMET_URL E2B_API_KEY=${RAMET_API_KEY:?}
unset E2B_DEBUG E2B_DOMAIN

# A small template, which has neither bash nor the default user.
export TEMPLATE=e2b-small-$$
vm=$(ramet vm create --memory 128M --disk 64M)
trap 'ramet snapshot delete "$TEMPLATE" >/dev/null' EXIT
ramet vm snapshot "$vm" --name "$TEMPLATE" >/dev/null
ramet vm delete "$vm" >/dev/null

status=0
node --test --test-concurrency=1 --test-reporter=spec npm/*.test.js || status=1
PYTHONDONTWRITEBYTECODE=1 "$venv/bin/python" -m pytest -q -p no:cacheprovider pypi/test_*.py ${RAMET_TEST_ALL:+pypi/slow.py} || status=1
exit $status
