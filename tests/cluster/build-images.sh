#!/usr/bin/env bash
# Builds both recipes into the directory $1, without an image registry. Needs root, buildah, debootstrap, micromamba
# and apptainer.
#   docker/      the Dockerfile's image, as an Apptainer sandbox
#   recipe/      the image of apptainer.def, built by an ordinary user with neither /etc/subuid nor fakeroot, as a sandbox
#   recipe.sif   the same as a SIF file, which needs recipe/opt/blocknas bound at /opt/blocknas
#   old-python/  Python 3.6, as on a login node
#
# The virtual environment /opt/blocknas is nine tenths of an image. Each build mounts it from environments/, and it is
# hard-linked into the sandbox afterwards, so it is never copied or compressed. It is reused until the dependencies
# change. If only the package's source has changed, no recipe is built, and the source is copied into both sandboxes.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1"
cd "$1"
output_directory=$PWD
version=$(cat "$project/.python-version")
site_packages=lib/python$version/site-packages
export BUILDAH_ISOLATION=chroot

run_buildah() { buildah --root "$output_directory/storage" --runroot "$output_directory/runroot" --storage-driver vfs "$@"; }

run_as_nobody() { setpriv --reuid=nobody --regid=nogroup --clear-groups env HOME="$PWD" "$@"; }

run_logged() {  # run_logged LOG_FILE COMMAND...
    "${@:2}" >"$1" 2>&1 || { tail -n 30 "$1" >&2; return 1; }
}

hash_files() { (cd context && find "$@" -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum); }

copy_context() {
    rm -rf context
    mkdir context
    tar --create --directory "$project" --exclude __pycache__ --exclude '*.whl' \
        Makefile .python-version scripts pyproject.toml constraints.txt README.md container blocknas \
        Dockerfile apptainer.def .dockerignore tests/cluster/build-images.sh | tar --extract --directory context
}

build_base() {
    if [[ ! -x base/opt/python/bin/python$version ]]; then
        rm -rf base base.partial
        run_logged debootstrap.log debootstrap --variant=minbase --include=ca-certificates bookworm base.partial
        micromamba create --yes --quiet --prefix "$PWD/base.partial/opt/python" --relocate-prefix /opt/python \
            --channel conda-forge "python=$version"
        ln -s /opt/python/bin/python3 base.partial/usr/local/bin/python3
        mv base.partial base
    fi
    mkdir -p base/opt/blocknas
    rm -f base/var/cache/apt/archives/*.deb
    # Trust the certificates that this machine trusts.
    cp /etc/ssl/certs/ca-certificates.crt base/etc/ssl/host-bundle.crt
    printf '[global]\ncert = /etc/ssl/host-bundle.crt\n' >base/etc/pip.conf
    echo force-unsafe-io >base/etc/dpkg/dpkg.cfg.d/no-fsync
}

build_dockerfile() {
    local container
    container=$(run_buildah from scratch)
    run_buildah add --quiet "$container" base /
    run_buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    run_buildah commit --quiet --rm "$container" localhost/base
    run_buildah push --quiet --disable-compression localhost/base docker-archive:base.tar
    mkdir -p environments/docker
    run_logged buildah.log run_buildah bud --pull-never --volume "$PWD/environments/docker:/opt/blocknas" \
        --build-arg BASE=localhost/base --tag localhost/blocknas context
    run_buildah push --quiet --disable-compression localhost/blocknas docker-archive:image.tar
    apptainer --quiet build --disable-cache --sandbox docker docker-archive:image.tar
    rm -rf storage runroot image.tar
    cp --archive --link environments/docker/. docker/opt/blocknas
    chmod a+rx docker base.tar
}

# This build takes torch as a wheel that the site supplies. Its other packages are those of the Dockerfile's build.
build_definition_file() {
    local environment=$PWD/environments/recipe python=$PWD/base/opt/python/bin/python$version
    if [[ ! -d $environment ]]; then
        "$python" -m pip download --quiet --no-deps --constraint context/constraints.txt --dest environments/wheels torch
        mkdir -p "$environment/$site_packages"
        find "environments/docker/$site_packages" -mindepth 1 -maxdepth 1 -regextype posix-extended \
            ! -regex '.*/(pip|blocknas|torch|torchgen|functorch)(-[^/]*)?' \
            -exec cp --archive --link --target-directory "$environment/$site_packages" {} +
        find "$environment" -type d -exec chown nobody {} +
    fi
    chown -R nobody context
    ln environments/wheels/torch-*.whl context/container
    # The wheel is deleted from the image's /opt/source only to keep the SIF file small.
    local arguments="--ignore-subuid --ignore-fakeroot-command --bind $environment:/opt/blocknas"
    arguments+=" --mksquashfs-args '-comp lz4 -wildcards -e opt/source/container/*.whl'"
    arguments+=" --build-arg BOOTSTRAP=docker-archive --build-arg BASE=$PWD/base.tar"
    (
        cd context
        run_logged ../apptainer.log run_as_nobody make image PYTHON="$python" IMAGE=recipe.sif BUILD_ARGS="$arguments"
        run_as_nobody apptainer --quiet build --sandbox recipe recipe.sif
        mv recipe recipe.sif ..
    )
    cp --archive --link "$environment/." recipe/opt/blocknas
}

update_package() {
    local image
    for image in docker recipe; do
        rm -rf "$image/opt/blocknas/$site_packages/blocknas"
        cp --recursive context/blocknas "$image/opt/blocknas/$site_packages"
        base/opt/python/bin/python3 -m compileall -q -s "$image" -p / "$image/opt/blocknas/$site_packages/blocknas"
    done
}

[[ -x old-python/bin/python3 ]] || micromamba create --yes --quiet --prefix "$PWD/old-python" --channel conda-forge python=3.6

copy_context
recipe_digest=$(hash_files .python-version constraints.txt pyproject.toml container scripts tests Dockerfile \
    apptainer.def .dockerignore blocknas/launch/slurm/runtime.py)
dependency_digest=$(hash_files .python-version constraints.txt container/install.sh container/requirements.lock)
if [[ $(cat recipes.sha256 2>/dev/null) == "$recipe_digest" ]]; then
    update_package
    exit
fi
if [[ $(cat dependencies.sha256 2>/dev/null) != "$dependency_digest" ]]; then
    rm -rf environments
fi
rm -rf ./*.sha256 docker recipe recipe.sif storage runroot image.tar base.tar

build_base
build_dockerfile
build_definition_file
echo "$dependency_digest" >dependencies.sha256
echo "$recipe_digest" >recipes.sha256
