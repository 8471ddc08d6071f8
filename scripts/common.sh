# shellcheck shell=bash
# Shared by the scripts, which all work from the root of the repository.
set -euo pipefail
[[ -z ${GRADWIRE_DATA:-} ]] || GRADWIRE_DATA=$(realpath "$GRADWIRE_DATA")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

data=${GRADWIRE_DATA:-/usr/share/datasets/fashion-mnist}
# shellcheck disable=SC2034
cores=$(getconf _NPROCESSORS_ONLN)

# configure DIR [OPTION...]: sets up a Meson build, and prints its log only if that fails.
configure() {
  local dir=$1 log again=()
  shift
  [[ ! -f $dir/build.ninja ]] || again=(--reconfigure)
  log=$(meson setup "${again[@]}" "$dir" -Ddata="$data" "$@" 2>&1) || { echo "$log" >&2 && return 1; }
}
