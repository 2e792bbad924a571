#!/usr/bin/env bash
# Run the tests and benchmarks that need a CUDA GPU: benchmarks/gpu.sh DATA_ROOT [run.py's flags]
set -uo pipefail
cd "$(dirname "$0")/.."

python -m pytest -q tests/ops tests/training tests/inference
python benchmarks/run.py "$@"
