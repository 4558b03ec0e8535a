#!/usr/bin/env bash
# Installs the last commit into clean environments outside the checkout, from a wheel, from the
# sdist and from a git URL, and runs the demo and the C++ example on each. Arguments choose among
# "wheel", "sdist" and "git". Each is a full build. The environments borrow the dependencies of
# `python`, and nothing is downloaded.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
(($#)) || set -- wheel sdist git

for kind in "$@"; do
  echo "== $kind"
  python -m venv --without-pip "$kind"
  python -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
    >"$(echo "$kind"/lib/python*/site-packages)/borrowed.pth"
  python=$work/$kind/bin/python
  offline=(--quiet --no-build-isolation --no-deps --no-index --no-cache-dir)

  case $kind in
    wheel)
      "$python" -m pip wheel "${offline[@]}" --wheel-dir dist ./source
      package=$(echo dist/*.whl)
      ;;
    sdist)
      (cd source && "$python" -c 'import setuptools.build_meta as b; b.build_sdist("../dist")')
      package=$(echo dist/*.tar.gz)
      ;;
    git) package=git+file://$work/source ;;
    *)
      echo "Unknown kind '$kind': expected wheel, sdist or git." >&2
      exit 2
      ;;
  esac
  "$python" -m pip install "${offline[@]}" "$package"

  prefix=$("$python" -c 'import torch_cudagraph_ext as cg; print(cg.cmake_prefix_path)')
  if [[ $prefix != "$(realpath "$kind")"/* ]]; then
    echo "The package was imported from $prefix, and not from the new environment." >&2
    exit 1
  fi
  "$python" source/examples/demo.py
  "$python" source/examples/deploy/export.py "$kind/model.pt"
  cmake -S source/examples/deploy -B "$kind/deploy" -DCMAKE_PREFIX_PATH="$prefix"
  cmake --build "$kind/deploy"
  "$kind/deploy/run_model" "$kind/model.pt" 1 3 224 224
done
