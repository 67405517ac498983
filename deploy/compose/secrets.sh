#!/usr/bin/env bash
# Generates the secrets once, and at every start gives each volume those that its holders need.
set -euo pipefail
cd /secrets
# The holders run as different users. What keeps them apart is the volumes that they mount.
umask 022

if [[ ! -e flightdeck/generated.env ]]; then
    arrestor keygen >flightdeck/draft
    for name in ARRESTOR_METRICS_TOKEN POSTGRES_PASSWORD REDIS_PASSWORD DEMO_KEY; do
        secret=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
        echo "$name=$secret"
    done >>flightdeck/draft
    mv flightdeck/draft flightdeck/generated.env
fi
# shellcheck source=/dev/null
source flightdeck/generated.env
ARRESTOR_DATABASE_URL=postgres://arrestor:$POSTGRES_PASSWORD@postgres/arrestor
export ARRESTOR_DATABASE_URL

lines() { for name; do echo "$name=${!name}"; done; }

lines ARRESTOR_{SIGNING_KEY,MASTER_KEY,FLEET_TOKEN,OWNER_TOKEN,METRICS_TOKEN,DATABASE_URL} DEMO_KEY >flightdeck/env
lines ARRESTOR_OWNER_TOKEN DEMO_KEY >flightdeck/client.env
lines ARRESTOR_{VERIFY_KEY,FLEET_TOKEN,METRICS_TOKEN} REDIS_PASSWORD >gateway/env
echo "$POSTGRES_PASSWORD" >postgres/password
echo "requirepass $REDIS_PASSWORD" >redis/redis.conf
echo "$ARRESTOR_METRICS_TOKEN" >prometheus/token
