#!/usr/bin/env bash
# One attempt of train_slurm.sh: runs train_nodes.sh on every node. On SIGTERM, the ranks save.
set -u
script_directory=$(dirname "${BASH_SOURCE[0]}")
is_stopping=
trap is_stopping=1 TERM

# The last node resolves the first one's name, which on that node may be a loopback address.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
master_name=$(scontrol show node "${nodes[0]}" | grep -oP 'NodeAddr=\K\S+')
if ! entry=$(srun --nodes=1 --ntasks=1 --nodelist="${nodes[-1]}" getent ahostsv4 "$master_name"); then
  echo "Cannot resolve $master_name on ${nodes[-1]}" >&2
  exit 1
fi
export MASTER=${entry%% *}:${PORT:-29600} NNODES=${#nodes[@]}
unset HOST # Some shells export the submitting machine's name in it.

# All nodes restart together, so per-node restarts are disabled. After one node fails, the others
# exit by themselves or are killed by --wait; --kill-on-bad-exit would send them SIGTERM, and their
# status would then report the crash as a requested stop.
srun --kill-on-bad-exit=0 --wait=60 --cpu-bind=none \
  ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  bash -c 'MAX_RESTARTS=0 NODE_RANK=$SLURM_NODEID exec bash "$@"' - \
  "$script_directory/train_nodes.sh" "$@" &
srun_pid=$!

# When Slurm ends the job, it has signalled the step itself.
has_running_step() {
  local query=(squeue --noheader --jobs="$SLURM_JOB_ID")
  [[ $("${query[@]}" --states=RUNNING) && $("${query[@]}" --steps --format=%j) == *bash* ]]
}

# srun answers SIGTERM by killing the step, so the signal goes through the controller instead.
while kill -0 "$srun_pid" 2>/dev/null; do
  if [[ $is_stopping ]] && has_running_step; then
    scancel --signal=TERM "$SLURM_JOB_ID" && break
  fi
  sleep 1
done
while wait "$srun_pid"; status=$?; kill -0 "$srun_pid" 2>/dev/null; do :; done
exit "$status"
