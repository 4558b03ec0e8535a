#!/usr/bin/env bash
# Builds and tests a copy of the working tree with each minor release of torch on PyPI, from 2.11 to
# the newest, and compiles the engine with the oldest CUDA Toolkit, which micromamba fetches.
# Arguments choose among these, as in "2.14 cuda12". Each takes about 6 GB in WORK, which is kept.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(realpath -m "${WORK:-$root/build/versions}")
mkdir -p "$work"

releases() {
  local newest
  newest=$("$python" -m pip index versions torch | sed -nE '1s/^torch \(2\.([0-9]+).*/\1/p')
  seq -f '2.%g' 11 "${newest:?pip could not list the releases of torch}"
}

install_torch() {
  "$python" -m venv "$work/$1" && "$work/$1/bin/pip" install --quiet "torch==$1.*"
}

check_torch() {
  local source=$work/$1/source
  install_torch "$1" && mkdir -p "$source" &&
    rm -rf "$source"/{benchmarks,csrc,tests} &&
    git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from=- --ignore-failed-read -c | tar -C "$source" -x &&
    make -C "$source" test PYTHON="$work/$1/bin/python"
}

# PyPI's torch is built for CUDA 13, so nothing is linked.
check_cuda12() {
  local prefix=$work/cuda12 headers folder
  [[ -d $prefix ]] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
    cuda-version=12.6 cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev libcublas-dev libcusolver-dev \
    libcusparse-dev || return
  "$prefix/bin/nvcc" --version && install_torch 2.11 || return
  "$prefix/bin/nvcc" -std=c++20 -arch=all-major -c "$root/csrc/driver/copy_kernel.cu" \
    -o "$prefix/copy_kernel.o" || return
  headers=$(echo "$work"/2.11/lib/python*/site-packages/torch/include)
  for folder in $(find "$root/csrc" -mindepth 1 -type d ! -name python); do
    find "$folder" -maxdepth 1 -name '*.cpp' -printf '#include "%p"\n' |
      c++ -x c++ -std=c++20 -DNDEBUG -fsyntax-only -isystem "$(echo "$prefix"/targets/*/include)" \
        -isystem "$headers" -isystem "$headers/torch/csrc/api/include" - || return
  done
}

if (($# == 0)); then
  all=$(releases) || exit
  set -- $all cuda12
fi
status=0
for name in "$@"; do
  case ${name,,} in
    cuda12) check=check_cuda12 ;;
    2.[0-9]*) check=check_torch ;;
    *)
      echo "Unknown version '$name': expected one of torch's, such as 2.14, or cuda12." >&2
      exit 2
      ;;
  esac
  if "$check" "$name" >"$work/$name.log" 2>&1; then
    echo "$name: passed"
  else
    echo "$name: FAILED, see $work/$name.log"
    status=1
  fi
done
exit $status
