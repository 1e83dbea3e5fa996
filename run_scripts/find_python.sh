#!/usr/bin/env bash
# Prints the path of a Python 3.13, the latest that PaddlePaddle has a build for.
# Unless PYTHON names one or the PATH has one, it is downloaded into .python in the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
version=3.13
prefix=$PWD/.python

# Prints the first usable interpreter among the arguments.
select_python() {
  local check="import ensurepip, sys; assert sys.version.startswith('$version.') and not sys.abiflags"
  for python in "$@"; do
    "$python" -c "$check; print(sys.executable)" 2>/dev/null && return
  done
  return 1
}

select_downloaded_python() {
  select_python "$prefix/conda/bin/python3" "$prefix"/uv/cpython-"$version"*/bin/python3
}

download_with_conda() {
  local client
  client=$(command -v micromamba mamba conda | head -n 1)
  [[ $client ]] || return 1
  echo "Downloading Python $version from conda-forge into $prefix, with ${client##*/}" >&2
  CONDA_PKGS_DIRS=$prefix/packages CONDA_REGISTER_ENVS=false MAMBA_REGISTER_ENVS=false \
    "$client" create --quiet --yes --prefix "$prefix/conda" \
    --override-channels --channel conda-forge "python=$version.*=*_cp${version/./}" >&2
}

download_with_uv() {
  local uv=uv
  if ! command -v uv >/dev/null; then
    echo "Downloading uv from PyPI into $prefix" >&2
    # Outside the checkout, as pyenv's python3 would look for the version in .python-version.
    (cd / && python3 -m venv "$prefix/tools") &&
      "$prefix/tools/bin/pip" install --quiet uv >&2 || return 1
    uv=$prefix/tools/bin/uv
  fi
  echo "Downloading Python $version (python-build-standalone) into $prefix, with uv" >&2
  "$uv" python install --no-bin --no-cache --install-dir "$prefix/uv" "$version" >&2
}

if [[ ${PYTHON:-} ]]; then
  select_python "$PYTHON" && exit
  echo "PYTHON=$PYTHON is not Python $version with the venv module; unset it to download one." >&2
  exit 1
fi
select_python python3 "python$version" || select_downloaded_python && exit
echo "ernie-mt needs Python $version, the latest that PaddlePaddle has a build for." >&2
download_with_conda || download_with_uv && select_downloaded_python && exit
echo "The download failed. Install Python $version, and name it in PYTHON." >&2
exit 1
