#!/usr/bin/env bash
# Installs a wheel or a git URL into a new environment outside the checkout, and does the main job.
# Usage: tools/try_install.sh PYTHON REQUIREMENT
set -euo pipefail
example="$(cd "$(dirname "$0")/.." && pwd)/examples/train.py"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
unset PYTHONPATH

"$1" -m venv "$folder/env"
"$folder/env/bin/pip" install -q --no-compile torch==2.13.0 "$2"
cd "$folder"
cp "$example" .
PATH="$folder/env/bin:$PATH"

status=0
samedevice check --format concise train.py 2> report.txt || status=$?
test "$status" -eq 1
grep -q cpu-tensor-in-forward report.txt
samedevice run --virtual-gpus 1 train.py 2> /dev/null | grep -q '^loss '
samedevice explain cpu-tensor-in-forward | grep -q 'device='
echo "$2 installs and works"
