#!/bin/sh
# Prints the path of a Python interpreter that can run blocknas. If there is none, installs one in .python, without root.
#
#   get-python.sh              $PYTHON if it is set, else the one in .python, else one on PATH, else a new one
#   get-python.sh --install    the one in .python, which every node that mounts the checkout can start
set -eu
version=$(cat .python-version)
prefix=$PWD/.python
local_python=$prefix/bin/python$version

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

is_usable() {  # Debian packages ensurepip separately, and `venv` fails without it.
    "$1" -c "import ensurepip, sys; sys.exit(sys.version_info < ($(echo "$version" | tr . ,)))" 2>/dev/null
}

install_with_conda() {  # $1 is micromamba, mamba or conda
    "$1" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "python=$version"
}

install_with_uv() {  # $1 is the uv executable
    UV_PYTHON_BIN_DIR=$prefix/bin "$1" python install --quiet --install-dir "$prefix/versions" "$version"
}

install_with_pip() {  # uv is a native executable, so the age of the Python that downloads it is irrelevant.
    python3 -m pip install --quiet --ignore-requires-python --only-binary :all: --target "$prefix/uv" uv &&
        install_with_uv "$prefix/uv/bin/uv"
}

install_python() {
    for installer in uv micromamba mamba conda python3; do
        command -v "$installer" >/dev/null || continue
        echo "Installing Python $version in $prefix with $installer."
        rm -rf "$prefix"
        case $installer in
            uv) install_with_uv uv || continue ;;
            python3) install_with_pip || continue ;;
            *) install_with_conda "$installer" || continue ;;
        esac
        if is_usable "$local_python"; then
            return
        fi
    done
    rm -rf "$prefix"
    fail "Error: blocknas needs Python $version, and none could be installed. This installs uv without root:" \
        "    curl -LsSf https://astral.sh/uv/install.sh | sh" \
        "Then run make again in a new shell. Without internet access, load a module with Python $version or" \
        "micromamba, or name an interpreter: make PYTHON=/path/to/python$version ..."
}

if [ "${1:-}" != --install ]; then
    if [ -n "${PYTHON:-}" ]; then
        is_usable "$PYTHON" ||
            fail "Error: PYTHON=$PYTHON is not Python $version or newer with ensurepip. Unset PYTHON, and make installs one."
        command -v "$PYTHON"
        exit
    fi
    if ! is_usable "$local_python" && is_usable "python$version"; then
        command -v "python$version"
        exit
    fi
fi
is_usable "$local_python" || install_python >&2
echo "$local_python"
