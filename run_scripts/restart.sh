#!/usr/bin/env bash
# Runs a training command, and restarts it RESTART_SECONDS (default 10) after each crash, up to
# MAX_RESTARTS times (default 3). Each attempt resumes from the newest checkpoint.
# SIGTERM and SIGINT are forwarded as SIGTERM, and prevent further restarts.
set -u
export ERNIE_MT_RESTARTS=1 # Makes `train` reject --overwrite.
is_stopping=
trap 'is_stopping=1; kill -TERM "$child_pid" 2>/dev/null' TERM INT
for ((restart_count = 0; ; restart_count++)); do
  "$@" &
  child_pid=$!
  # A trapped signal interrupts `wait` while the job is still saving.
  while wait "$child_pid"; status=$?; kill -0 "$child_pid" 2>/dev/null; do :; done
  [[ $is_stopping ]] && ((status != 0)) && exit 143
  # 2 is invalid input. 15, 130 and 143 are a launcher or a rank that received a stop signal.
  case $status in 0 | 2 | 15 | 130 | 143) exit "$status" ;; esac
  ((restart_count < ${MAX_RESTARTS:-3})) || exit "$status"
  echo "The job failed with status $status; restarting it" >&2
  sleep "${RESTART_SECONDS:-10}"
  [[ $is_stopping ]] && exit 143
done
