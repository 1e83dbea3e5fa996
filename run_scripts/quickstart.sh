#!/usr/bin/env bash
# Installs the project and runs the demo. Arguments are passed to `ernie-mt demo`.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/run_scripts/setup.sh"
"$root/.venv/bin/ernie-mt" demo "$@"
printf 'To use the ernie-mt command in this shell: source %q\n' "$root/.venv/bin/activate" >&2
