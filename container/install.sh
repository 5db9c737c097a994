#!/bin/sh
# Installs all that the image holds except blocknas. Both recipes run this on Debian with Python: install.sh CUDA
set -eu
cuda=$1
source=$(dirname "$0")/..
pip="/opt/blocknas/bin/pip install --no-cache-dir --constraint $source/constraints.txt"

# Apptainer binds the host's /tmp, which may be too small for the wheels. This directory is in APPTAINER_TMPDIR.
TMPDIR=$(mktemp --directory /opt/tmp.XXXXXX)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

# Without a line in /etc/subuid, the build's user namespace maps only root. apt then cannot switch to its own user,
# and the PostgreSQL package can create its user and change file owners only under fakeroot.
export DEBIAN_FRONTEND=noninteractive
apt="apt-get --yes --no-install-recommends --option APT::Sandbox::User=root --option Dpkg::Options::=--force-confold"
mkdir -p /etc/postgresql-common
echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf
$apt update
touch "$TMPDIR/owner-test"
if chown 1:1 "$TMPDIR/owner-test" 2>/dev/null; then
    $apt install ca-certificates postgresql
else
    $apt install fakeroot
    FAKEROOTDONTTRYCHOWN=1 fakeroot $apt install ca-certificates postgresql
fi
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/blocknas
if ls "$source"/container/torch-*.whl >/dev/null 2>&1; then
    $pip "$source"/container/torch-*.whl  # a build that the site supplies
elif [ "$cuda" = cu132 ]; then
    $pip torch  # its default build
else
    $pip uv
    pins=$(cat "$source/constraints.txt")
    if [ "$cuda" = cu126 ]; then
        pins=$(echo "$pins" | sed 's/^torch==.*/torch==2.14.1/')  # the last with a build for CUDA 12
    fi
    echo "$pins" | /opt/blocknas/bin/uv pip install --no-cache --compile-bytecode --python /opt/blocknas \
        --constraint /dev/stdin --torch-backend "$cuda" torch
    /opt/blocknas/bin/pip uninstall --yes uv
fi
$pip --no-deps --requirement "$source/container/requirements.lock"
