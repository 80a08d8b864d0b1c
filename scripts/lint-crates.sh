#!/bin/bash
# Checks the licences, sources and duplicate versions of the crates that Ramet uses, by deny.toml.
# It leaves out advisories, which need the internet and change without a commit.
set -euo pipefail

cd "$(dirname "$0")/.."
deny=$(scripts/conda-tool.sh cargo-deny 0.19.0 cargo-deny)
"$deny" --locked check --deny unmatched-skip --deny unnecessary-skip licenses sources bans
