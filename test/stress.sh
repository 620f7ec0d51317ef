#!/usr/bin/env bash
# Looks for flaky tests: runs all of them again and again, with more at once than there are cores. The Go tests also
# run a package at a time, since ranks sleep and wake differently on a quiet machine.
#
#   stress.sh ROUNDS
#
# It prints a line for each round, and keeps the output of those that fail.
set -uo pipefail
cd "$(dirname "$0")/.."

logs=$(mktemp -d)
for round in $(seq "$1"); do
	log=$logs/$round began=$SECONDS result=passed
	go test -count 1 -race -timeout 20m -p 1 ./... >"$log.quiet" 2>&1 || result=FAILED
	go test -count 1 -race -timeout 20m ./... >"$log.go" 2>&1 &
	.venv/bin/pytest --quiet --numprocesses $((2 * $(nproc) + 1)) --dist loadfile >"$log.py" 2>&1 || result=FAILED
	wait $! || result=FAILED
	echo "round $round $result after $((SECONDS - began))s; pytest: $(tail -n 1 "$log.py")"
	if [[ $result == passed ]]; then
		rm "$log".*
	else
		grep -h -e '^FAILED' -e '^ERROR' -e '^--- FAIL' "$log".*
	fi
done
rmdir "$logs" 2>/dev/null || {
	echo "the output is in $logs"
	exit 1
}
