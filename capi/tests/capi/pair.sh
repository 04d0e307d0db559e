#!/usr/bin/env bash
# Runs a program as a server and as its client, with a library preloaded.
# These servers listen on every address, so the caller gives this script its own network namespace.
#
# Usage: pair.sh wait|stop LIBRARY 'CLIENT ARGUMENTS' PROGRAM [ARGUMENT...]
set -euo pipefail

ending=$1 library=$2
read -ra client_arguments <<<"$3"
shift 3

ip link set lo up
LD_PRELOAD=$library "$@" &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT

# A worker listens too, on a port of the kernel's choice, which is a higher one.
until [[ $(ss -Hltn 'sport < :32768') ]]; do
    kill -0 "$server"
    sleep 0.02
done

LD_PRELOAD=$library "$@" "${client_arguments[@]}"
if [[ $ending == wait ]]; then
    wait "$server"
else
    kill "$server"
fi
