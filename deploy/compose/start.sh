#!/usr/bin/env bash
# Runs `arrestor ARGS...` with the secrets in this container's volume.
set -euo pipefail

set -a
# shellcheck source=/dev/null
source /secrets/env
set +a

if [[ ,${PROFILES:-}, == *,redis,* ]]; then
    unset ARRESTOR_CLUSTER_LISTEN ARRESTOR_CLUSTER_PEERS
    export ARRESTOR_REDIS_URL=redis://:$REDIS_PASSWORD@redis:6379
fi
exec arrestor "$@"
