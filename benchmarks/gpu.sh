#!/usr/bin/env bash
# Builds, tests, sanitizes and times the GPU path in nine minutes, with no network and no model.
# Usage: benchmarks/gpu.sh [folder for the results]
set -uo pipefail
out=$(realpath -m "${1:-$(dirname "$0")/../build/gpu-results}")
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
: >"$out/summary.txt" >"$out/figures.jsonl"

# stage NAME LOG DEADLINE COMMAND...: a stage that hangs loses only its own time, and one that is
# quick leaves the rest to the next.
stage() {
  local name=$1 log=$2 left=$(($3 - SECONDS)) status=0
  timeout -k 3 $((left > 0 ? left : 1)) "${@:4}" >>"$out/$log.log" 2>&1 || status=$?
  case $status in 0) verdict=ok ;; 124 | 137) verdict="FAILED: out of time" ;; *) verdict=FAILED ;; esac
  echo "${SECONDS}s $name: $verdict" | tee -a "$out/summary.txt"
  return $status
}

stage device build 30 "$python" -c "import jax; print(jax.__version__, jax.devices('cuda')[0].device_kind)" &&
  stage configure build 60 cmake -S ffi -B build/gpu -DCMAKE_BUILD_TYPE=Release -DJAX_SPEC_CUDA=ON \
    -DCMAKE_CUDA_ARCHITECTURES=native -DCMAKE_CUDA_FLAGS=-lineinfo -DCMAKE_INSTALL_PREFIX="$PWD" \
    -DPython_EXECUTABLE="$(command -v "$python")" -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" &&
  stage build build 150 cmake --build build/gpu --parallel --target install || exit

# With an allocation of its own for each buffer, the sanitizer knows where one ends.
(
  export XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_PYTHON_CLIENT_PREALLOCATE=false
  deadline=$((SECONDS + 90))
  pytest=("$python" -m pytest -q tests/kernels/test_{bookkeeping,experimental}.py)
  stage tests tests $deadline "${pytest[@]}" &
  stage definitions tests $deadline "$python" -m pytest -q tests/kernels/test_definitions.py &
  for tool in memcheck racecheck synccheck; do
    stage $tool $tool $deadline compute-sanitizer --tool $tool --kernel-name kns=jax_spec \
      --report-api-errors no --error-exitcode 1 "${pytest[@]}" &
  done
  wait
)

export XLA_PYTHON_CLIENT_MEM_FRACTION=0.9
bench() { stage "${*:2}" benchmarks "$1" "$python" -m benchmarks.gpu --output "$out/figures.jsonl" "${@:2}"; }
bench 260 --experimental kernels cudnn step
bench 380 kernels step
bench 420 dense
bench 480 --experimental rollouts
bench 535 rollouts

cat "$out/figures.jsonl"
! grep -q FAILED "$out/summary.txt"
