#!/usr/bin/env bash
# Installs the project and runs the tests. Arguments are passed to pytest; -m "" runs them all.
# The comparisons with Transformers run too after `run_scripts/setup.sh peers`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash run_scripts/setup.sh test
# Hundreds of processes import the package, and the workers share the cores.
unset PYTHONDONTWRITEBYTECODE
export OMP_WAIT_POLICY=passive
exec .venv/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal \
  -m "not slow and not stress" "$@"
