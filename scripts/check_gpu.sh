#!/usr/bin/env bash
# Every check that needs a GPU, from the source tree, with no network. The time limits add up to under 8 minutes.
# PYTHON names the interpreter, and the argument a folder for the logs.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
logs=${1:-$(mktemp -d)}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$logs" "$site/xla_backend-0.dist-info"

# torch finds the backend by an entry point. This declares it to every process, without installing anything.
printf 'Metadata-Version: 2.1\nName: xla-backend\nVersion: 0\n' >"$site/xla_backend-0.dist-info/METADATA"
printf '[torch_dynamo_backends]\nxla = xla_backend.backend:xla\n' >"$site/xla_backend-0.dist-info/entry_points.txt"
PYTHONPATH=$(printf '%s:' "$PWD"/packages/*/src)$site${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH HF_HUB_OFFLINE=1 XLA_BACKEND_CACHE_DIR=

# Without a card the tests would skip, and so pass.
timeout 40 "$python" - <<'PYTHON' || exit 1
import jax, pytest, torch
step = torch.compile(torch.sin, backend="xla", options={"strict": True})
assert torch.cuda.is_available(), "torch sees no GPU"
step(torch.ones(4, device="cuda")).cpu()
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, jax {jax.__version__}")
PYTHON

check() {
    local name=$1 seconds=$2
    shift 2
    timeout --kill-after=3 "$seconds" "$python" -u -m "$@" >"$logs/$name.log" 2>&1
    local status=$?
    printf '\n== %s: exit status %s (124 is the time limit)\n%s\n' "$name" "$status" "$(tail -n 40 "$logs/$name.log")"
    [ "$status" = 0 ] || touch "$site/failed"
}

pytest=(pytest -q -p no:cacheprovider --tb=short)
tests=packages/xla-backend/tests
# These need the card to themselves, or depend on timing.
alone="most_of_the_card or out_of_memory or waits_neither"

check cuda 150 "${pytest[@]}" "$tests/test_cuda.py" -k "not ($alone) and not attention" &
check attention 150 "${pytest[@]}" "$tests/test_cuda.py" -k attention &
for file in $(grep -lE 'def test_\w+\((.*, )?device[,)]' "$tests"/test_*.py); do
    check "$(basename "$file" .py)" 150 "${pytest[@]}" "$file" -k cuda &
done
check sweep 150 tests.opsweep --device cuda --samples 2 --every 16 &
check sweep_gradients 150 tests.opsweep --device cuda --samples 2 --every 32 --seed 1 --gradients &
check sweep_bfloat16 150 tests.opsweep --device cuda --samples 2 --every 16 --seed 2 --dtypes bfloat16 &
wait
check memory 45 "${pytest[@]}" "$tests/test_cuda.py" -k "$alone"
TORCHINDUCTOR_COMPILE_THREADS=2 check benchmark 230 benchmarks.cuda --jobs 20 --limit 180 --seconds 0.5

echo "The logs are in $logs."
[ ! -e "$site/failed" ]
