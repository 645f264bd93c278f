#!/usr/bin/env bash
# Installs pkvjax into a new environment outside the checkout, then runs the command and the
# README's examples there.
#
#     .ci/check_install.sh wheel    builds a wheel from the working tree
#     .ci/check_install.sh git      installs the last commit by its git URL
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

case ${1:-} in
    wheel)
        python3 -m pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
        requirement=$(echo "$scratch"/dist/*.whl)
        ;;
    git) requirement="pkvjax @ git+file://$checkout" ;;
    *)
        echo "Usage: $0 wheel|git" >&2
        exit 2
        ;;
esac
bash "$checkout/.ci/make_env.sh" venv "$requirement"

test -f venv/lib/python*/site-packages/pkvjax/py.typed
venv/bin/python -c 'import pallas_kernels'
venv/bin/pkvjax generate "What is the capital of France?" --max-new-tokens 12 | tee answer.txt
grep -q Paris answer.txt

awk '/^```/ { inside = ($0 == "```python"); next } inside' "$checkout/README.md" >readme.py
venv/bin/python readme.py | tee answer.txt
grep -q Paris answer.txt
echo "pkvjax works when installed from $requirement"
