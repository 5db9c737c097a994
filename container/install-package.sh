#!/bin/sh
# Installs blocknas itself. It is a separate step so that Docker reuses the layer of install.sh after a source change.
set -eu
/opt/blocknas/bin/pip install --no-cache-dir --no-deps "$(dirname "$0")/.."
/opt/blocknas/bin/pip check
