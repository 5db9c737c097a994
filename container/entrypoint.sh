#!/bin/sh
# Docker starts as root. Become the owner of the mounted working folder, so that the results are theirs.
if [ "$(id -u)" = 0 ] && [ "$(stat -c %u .)" != 0 ]; then
    exec setpriv --reuid "$(stat -c %u .)" --regid "$(stat -c %g .)" --clear-groups \
        env HOME=/tmp USER=blocknas blocknas "$@"
fi
exec blocknas "$@"
