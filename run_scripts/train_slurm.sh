#!/usr/bin/env bash
# From the checkout: sbatch --nodes 4 --gpus-per-node 8 run_scripts/train_slurm.sh --corpus ...
# Arguments are passed to `ernie-mt train`. Options of sbatch override the #SBATCH lines.
#   SCRIPTS  this directory, if the job is not submitted from the checkout
#   PORT     a free port on the first node; default: 29600
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail
script_directory=${SCRIPTS:-$SLURM_SUBMIT_DIR/run_scripts}
is_at_time_limit='' job_pid=''
stop_training() { kill -TERM "$job_pid" 2>/dev/null; }
trap 'is_at_time_limit=1; stop_training' USR1
trap stop_training TERM

# Prints the value of the key $1 in the output of `scontrol show` with the other arguments.
read_field() { scontrol show "${@:2}" | grep -oP -m 1 "(^|\s)$1\s*=\s*\K\S+"; }

bash "$script_directory/restart.sh" bash "$script_directory/slurm_step.sh" "$@" &
job_pid=$!
while wait "$job_pid"; status=$?; kill -0 "$job_pid" 2>/dev/null; do :; done
# Finished, given invalid input, or already cancelled or requeued.
if ((status == 0 || status == 2)) || [[ $(read_field JobState job "$SLURM_JOB_ID") != RUNNING ]]; then
  exit "$status"
fi

# Slurm does not requeue a job that exits before its time limit or its GraceTime has passed.
if [[ $is_at_time_limit || $(read_field PreemptTime job "$SLURM_JOB_ID") == [0-9]* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
elif ((status != 143)) && ! timeout 60 srun true; then
  echo "A node does not respond; waiting for Slurm to mark it down and requeue the job" >&2
  sleep $((2 * $(read_field SlurmdTimeout config)))
fi
exit "$status"
