#!/bin/sh
# Creates the virtual environment $1, unless it exists with a Python that can run blocknas.
set -eu
directory=$1
scripts=$(dirname "$0")

if [ ! -e "$directory/bin/pip" ] && [ ! -L "$directory/bin/python" ]; then
    python=$("$scripts/get-python.sh")
    "$python" -m venv "$directory"
elif PYTHON=$directory/bin/python "$scripts/get-python.sh" >/dev/null 2>&1; then
    [ -e "$directory/bin/pip" ] || "$directory/bin/python" -m venv "$directory"
else
    echo "Error: the Python of $directory is missing or older than $(cat .python-version). Run: rm -r $directory" >&2
    exit 1
fi
