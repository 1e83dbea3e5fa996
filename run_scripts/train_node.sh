#!/usr/bin/env bash
# Trains on this machine with NPROC ranks (default: one for each GPU), restarting after a crash.
# Arguments are passed to `ernie-mt train`.
set -euo pipefail
script_directory=$(dirname "${BASH_SOURCE[0]}")
source "$script_directory/ranks.sh"
exec bash "$script_directory/restart.sh" ernie-mt train "$@" --nproc "$NPROC"
