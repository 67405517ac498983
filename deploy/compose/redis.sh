#!/bin/sh
# Runs `redis-server ARGS...` with the generated password.
set -eu

case ,$PROFILES, in
*,redis,*) exec redis-server /secrets/redis.conf "$@" ;;
esac
echo "Set COMPOSE_PROFILES=redis. With --profile alone, the gateways cannot tell that they should use Redis." >&2
exit 1
