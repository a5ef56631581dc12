#!/bin/sh
# Runs a command in .venv, which is made or brought up to date first:
#   ./run.sh python train_agent.py --preset qwen-test
set -eu
root=$(cd "$(dirname "$0")" && pwd)
venv="$root/.venv"

find_python() {
    for name in "${PYTHON:-python3}" python3.13 python3.12 python3.11 python3.14; do
        if "$name" -c 'import sys; sys.exit(not 11 <= sys.version_info[1] <= 14)' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "Python 3.11 to 3.14 was not found. Install it, or name it in PYTHON." >&2
    exit 2
}

if ! cmp -s "$root/requirements.txt" "$venv/installed.txt"; then
    echo "Installing into $venv (about 9 GB the first time)." >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv "$venv" >&2
    fi
    # uv takes a minute where pip takes ten, but it does not read pip's settings for mirrors.
    {
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv &&
            "$venv/bin/uv" pip install -q --compile-bytecode -p "$venv" -r "$root/requirements.txt" ||
            "$venv/bin/python" -m pip install -r "$root/requirements.txt"
    } >&2
    cp "$root/requirements.txt" "$venv/installed.txt"
fi

# Scripts in any folder can then import art_unsloth, also after the checkout has moved.
for packages in "$venv"/lib/python*/site-packages; do
    [ -f "$packages/art_unsloth.pth" ] || echo ../../../.. >"$packages/art_unsloth.pth"
done

export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
exec "$@"
