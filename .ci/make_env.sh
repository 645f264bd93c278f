#!/usr/bin/env bash
# Makes a virtual environment and installs into it.
#
#     .ci/make_env.sh FOLDER REQUIREMENT...
#
# PYTHON names the interpreter: a path, or a version such as 3.11. CUDA is 12, 13 or none.
# By default both are detected.
set -euo pipefail

folder=$1
shift

# pyenv's shims run only the selected version, so its installations are tried by path.
find_python() {
    local version candidate
    for version in "$@"; do
        for candidate in "python$version" \
            "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python3; do
            if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' \
                2>/dev/null; then
                echo "$candidate"
                return
            fi
        done
    done
    echo "Found no Python with venv among: $*. Install one (3.11 or later; on Debian and" \
        "Ubuntu also python3-venv), or set PYTHON to its path." >&2
    return 1
}

# CUDA 13 needs driver 580 and compute capability 7.5.
find_cuda() {
    local gpus
    if ! gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
        2>/dev/null) || [[ -z $gpus ]]; then
        echo none
    else
        awk -F', ' '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print old ? 12 : 13 }' <<<"$gpus"
    fi
}

if [[ ! -x $folder/bin/pip ]]; then
    case ${PYTHON:-} in
        "") python=$(find_python 3.13 3.14 3.12 3 3.11) ;;
        3.*) python=$(find_python "$PYTHON") ;;
        *) python=$PYTHON ;;
    esac
    echo "Making $folder with $("$python" --version)"
    "$python" -m venv "$folder"
fi

cuda=${CUDA:-$(find_cuda)}
case $cuda in
    none) ;;
    12 | 13)
        set -- "$@" "jax[cuda$cuda]"
        if "$folder/bin/python" -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then
            echo "The GPU kernels need Python 3.12 or later. With 3.11, attention runs on XLA." >&2
        fi
        ;;
    *)
        echo "CUDA must be 12, 13 or none, not '$cuda'." >&2
        exit 2
        ;;
esac

echo "Installing $*"
# uv is several times quicker, but it does not read pip's settings for mirrors and certificates.
if ! { "$folder/bin/pip" install --quiet --disable-pip-version-check uv &&
    "$folder/bin/uv" pip install --quiet --python "$folder/bin/python" "$@"; }; then
    echo "uv failed, so trying pip." >&2
    "$folder/bin/pip" install --disable-pip-version-check "$@"
fi
