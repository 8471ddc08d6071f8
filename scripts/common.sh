# shellcheck shell=bash
# Shared by the scripts, which all work from the root of the repository.
set -euo pipefail
[[ -z ${GRADWIRE_DATA:-} ]] || GRADWIRE_DATA=$(realpath "$GRADWIRE_DATA")
[[ -z ${GRADWIRE_TORCH:-} ]] || GRADWIRE_TORCH=$(realpath "$GRADWIRE_TORCH")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

data=${GRADWIRE_DATA:-/usr/share/datasets/fashion-mnist}
# shellcheck disable=SC2034
cores=$(getconf _NPROCESSORS_ONLN)

# Sets `libtorch` to GRADWIRE_TORCH, or else to conda-forge's build, or to nothing where that cannot be had.
find_libtorch() {
  libtorch=${GRADWIRE_TORCH:-$PWD/build/libtorch}
  if [[ -z ${GRADWIRE_TORCH:-} && ! -d $libtorch ]]; then
    { hash micromamba 2>/dev/null && micromamba create -y -q -p "$libtorch" -c conda-forge pytorch-cpu=2.14; } || { rm -rf "$libtorch" && libtorch=; }
  fi
}

# configure DIR [OPTION...]: sets up a Meson build, and prints its log only if that fails.
configure() {
  local dir=$1 log again=()
  shift
  [[ ! -f $dir/build.ninja ]] || again=(--reconfigure)
  log=$(meson setup "${again[@]}" "$dir" -Ddata="$data" "$@" 2>&1) || { echo "$log" >&2 && return 1; }
}
