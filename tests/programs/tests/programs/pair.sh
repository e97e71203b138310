#!/bin/sh
# Usage: pair.sh PORT PROGRAM [ARGUMENT...]
# Runs the program as a server and, once that listens, as its client. Fails unless both succeed.
port=$1
shift
"$@" -p "$port" &
server=$!
until grep -qs ":$(printf %04X "$port") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; do
    kill -0 "$server" || exit
    sleep 0.02
done
"$@" -p "$port" 127.0.0.1 && wait "$server"
