# shellcheck shell=bash
# Shared by the scripts, which all work from the root of the repository.
set -euo pipefail
[[ -z ${GRADWIRE_DATA:-} ]] || GRADWIRE_DATA=$(realpath "$GRADWIRE_DATA")
[[ -z ${GRADWIRE_TORCH:-} ]] || GRADWIRE_TORCH=$(realpath "$GRADWIRE_TORCH")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

data=${GRADWIRE_DATA:-/usr/share/datasets/fashion-mnist}
# shellcheck disable=SC2034
cores=$(getconf _NPROCESSORS_ONLN)

results=build/results

# record NAME COMMAND...: runs a check, and notes among the results whether it has passed.
record() {
  echo "== $1"
  "${@:2}" || { echo fail >"$results/$1.status" && return 1; }
  echo pass >"$results/$1.status"
}

# provide FOLDER COMMAND...: runs a command that installs into the folder, unless an earlier one has finished.
# A failure counts among the results.
provide() {
  local folder=$1 verdict=$results/install-${1##*/}.status
  rm -f "$verdict"
  [[ ! -d $folder || -e $folder.unfinished ]] || return 0
  mkdir -p "$results" && rm -rf "$folder" && touch "$folder.unfinished"
  "${@:2}" || { echo "This install failed: ${*:2}" >&2 && echo fail >"$verdict" && return 1; }
  rm "$folder.unfinished"
}

# from_pypi FOLDER PACKAGE... and from_conda_forge FOLDER PACKAGE...
from_pypi() { provide "$1" python3 -m pip install --quiet --target "$@"; }
from_conda_forge() { provide "$1" micromamba create -y -q -c conda-forge -p "$@"; }

# Sets `libtorch` to GRADWIRE_TORCH, or else to conda-forge's build, or to nothing. It fails if an install does.
find_libtorch() {
  libtorch=${GRADWIRE_TORCH:-}
  local folder=$PWD/build/libtorch
  [[ -z $libtorch ]] && { [[ -d $folder ]] || hash micromamba 2>/dev/null; } || return 0
  from_conda_forge "$folder" pytorch-cpu=2.14 && libtorch=$folder
}

# configure DIR [OPTION...]: sets up a Meson build, and prints its log only if that fails.
configure() {
  local dir=$1 log again=()
  shift
  # Meson never repeats a probe for a header or library, though a package may have arrived since. With its
  # cache emptied it starts again from the stored options, and unlike `--wipe` that keeps what is built.
  [[ ! -f $dir/meson-private/coredata.dat ]] || { : >"$dir/meson-private/coredata.dat" && again=(--reconfigure); }
  log=$(meson setup "${again[@]}" "$dir" -Ddata="$data" "$@" 2>&1) || { echo "$log" >&2 && return 1; }
}
