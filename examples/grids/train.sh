#!/usr/bin/env bash
# usage: train.sh GRIDS OUTPUT_DIRECTORY [flags of ernie-mt train]
set -euo pipefail
script_directory=$(dirname "${BASH_SOURCE[0]}") grids=$1 output_directory=$2
shift 2
plugin=(--plugin "$script_directory/grids.py" --reader grid)

if [[ ! -d $output_directory/tokenizer ]]; then
  ernie-mt tokenizer train "$grids" "${plugin[@]}" --kind char --lowercase false \
    --out "$output_directory/tokenizer"
fi
ernie-mt train --corpus "$grids" "${plugin[@]}" --tokenizer "$output_directory/tokenizer" \
  --out "$output_directory" --task_group_json "$script_directory/tasks.json" \
  --model modern-tiny --num_train_steps 1000 "$@"
