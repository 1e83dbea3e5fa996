#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras named in $1 (such as test,lint).
#   PYTHON            the interpreter for a new .venv
#   PADDLE_GPU_INDEX  the package index from which to install paddlepaddle-gpu in place of
#                     paddlepaddle; .venv remembers it, and keeps the GPU build from then on
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .venv/bin/pip ]; then
  python=$(bash run_scripts/find_python.sh)
  "$python" -m venv .venv
fi

has_distribution() { compgen -G ".venv/lib/python*/site-packages/$1-*.dist-info" >/dev/null; }
stored_index=$(cat .venv/gpu-index 2>/dev/null || true)
index=${PADDLE_GPU_INDEX:-$stored_index}

# Prints the project's requirements with the extras in $1, and with Paddle's GPU build.
list_gpu_requirements() {
  .venv/bin/python - "$1" <<'END'
import re, sys, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
requirements = project["dependencies"]
for extra in filter(None, sys.argv[1].split(",")):
    requirements += project["optional-dependencies"][extra]
print(re.sub(r"(?m)^paddlepaddle\b", "paddlepaddle-gpu", "\n".join(requirements)))
END
}

# The stamp is a copy of the pyproject.toml from which these extras were last installed.
stamp=".venv/installed-${1:-core}"
is_gpu='' needs_replacement=''
if [[ $index ]] || has_distribution paddlepaddle_gpu; then
  is_gpu=1
  if [[ $index != "$stored_index" ]] || has_distribution paddlepaddle ||
    ! has_distribution paddlepaddle_gpu; then
    needs_replacement=1
  fi
fi
[[ ! $needs_replacement ]] && cmp -s pyproject.toml "$stamp" && exit

echo "Installing into .venv; the first time takes a few minutes" >&2
if [[ ! $is_gpu ]]; then
  .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
else
  list_gpu_requirements "${1:-}" >.venv/requirements.txt
  options=(--quiet ${index:+--extra-index-url "$index"})
  if [[ $needs_replacement ]]; then
    # The two builds have the same files, so both are removed, once the new one is at hand.
    wheel_directory=.venv/wheels
    trap 'rm -rf "$wheel_directory"' EXIT
    if ! .venv/bin/pip download "${options[@]}" --no-deps --dest "$wheel_directory" \
      "$(grep ^paddlepaddle-gpu .venv/requirements.txt)"; then
      echo "Set PADDLE_GPU_INDEX to the index that Paddle's install page gives for your CUDA." >&2
      exit 1
    fi
    .venv/bin/pip uninstall --quiet --yes paddlepaddle paddlepaddle-gpu 2>/dev/null
    (umask 077 && echo "$index" >.venv/gpu-index) # The URL may include a password.
    options+=("$wheel_directory"/*.whl)
  fi
  # The project's metadata names the CPU build, which pip would report as missing.
  .venv/bin/pip install "${options[@]}" --no-warn-conflicts --requirement .venv/requirements.txt
  .venv/bin/pip install --quiet --no-deps --editable .
fi
cp pyproject.toml "$stamp"
