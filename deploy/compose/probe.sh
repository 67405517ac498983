#!/usr/bin/env bash
# probe.sh HOST PORT PATH: succeeds if that answers 200. The image has no curl.
set -euo pipefail

exec 3<>"/dev/tcp/$1/$2"
printf 'GET %s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n' "$3" "$1" >&3
read -r _ status _ <&3
[[ $status == 200 ]]
