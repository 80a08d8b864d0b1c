#!/bin/bash
# Usage: write.sh DIRECTORY
#
# Fills the data directory RAMET_HOME with the `ramet` on the PATH, and shuts its daemon down. DIRECTORY
# gets what that release says of the records (answers.jsonl), a token's secret, and an export.
# shellcheck disable=SC2016 # Single quotes hold what the guest's shell expands.
set -euo pipefail

out=$1
exec >/dev/null

printf 'a value' | ramet secret set STORED
ramet vm create --name sleeper --memory 128M --disk 64M --env 'GREETING=hello, "world"' --secret STORED \
    --label kind=fixture --persistence persistent --egress none --allow example.com:443 \
    --budget commands=1000 --checkpoint-keep 3
ramet vm exec sleeper 'echo first | tee /run/notes >/root/notes; sync
    sleep 100000 >/dev/null 2>&1 & echo $! >/run/pid'
ramet vm snapshot sleeper --name kept
ramet snapshot export kept "$out/kept.ramet"
ramet vm checkpoint sleeper marked
stopped=$(ramet vm fork sleeper)
ramet vm exec "$stopped" 'echo fork >>/root/notes'
ramet vm stop "$stopped"
ramet vm exec sleeper 'echo second | tee -a /run/notes >>/root/notes'
ramet vm suspend sleeper
ramet token create --vm sleeper --user root >"$out/token"
# That VM has no such event, so nothing is ever sent.
ramet webhook create http://127.0.0.1:9/unused --vm "$stopped" --event progress

for question in 'vm list' 'vm budget sleeper' 'vm checkpoints sleeper' 'vm history sleeper' \
    'snapshot list' 'secret list' 'token list' 'webhook list'; do
    read -ra words <<<"$question"
    answer=$(ramet --json "${words[@]}" | sed 's/^ *//' | tr -d '\n')
    printf '["%s", %s]\n' "$question" "$answer"
done >"$out/answers.jsonl"
ramet shutdown
