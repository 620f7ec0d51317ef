# A rank that prints numbered lines, counts them in the store, and meets the others at barriers.
exec 3>journal
host=$(uname -n) who=$RANK
[ "$MUSTER_ROLE" != b ] || who=$((CHAOS_SPLIT + RANK))
note() { echo "$1 $who $MUSTER_ATTEMPT $host $2" >&3; }

fail() {
    note error "$1"
    echo "$1" >&2
    [ -z "$CHAOS_STUBBORN" ] || sleep 5
    exit 1
}

# A call that fails in silence was ended by the signal to our group.
call() { reply=$(muster "$@" 2>&1) || { [ -z "$reply" ] || fail "$reply"; false; }; }

terminated() {
    note term
    [ -n "$CHAOS_STUBBORN" ] || exit 143
    trap : TERM
    while :; do
        call barrier
        sleep 0.2
    done
}

trap terminated TERM
setsid sleep 600 >/dev/null 2>&1 3>&- &

step=0
while :; do
    name=$who.$MUSTER_ATTEMPT.$step
    if [ "$name" = "$CHAOS_CRASH" ]; then
        note crash $$
        echo "last words of rank $who" >&2
        exit 7
    fi
    printf '%s %s' "$name" "$CHAOS_FILL"
    [ $step != 2 ] || sleep 0.04 # muster shows the start of a line after 30 ms
    printf ' %s\n' "$name" && note step $step
    if [ $((step % WORLD_SIZE)) = "$RANK" ]; then
        call kv add steps && [ "$reply" != $((step + 1)) ] && note wrong "the store counts $reply at step $step"
        [ -e finish ] && : >"last.$MUSTER_ROLE.$MUSTER_ATTEMPT.$step"
        [ $step -lt 6 ] || sleep 0.2
    fi
    call barrier
    [ -e "last.$MUSTER_ROLE.$MUSTER_ATTEMPT.$step" ] && break
    step=$((step + 1))
done
note done
sleep "0.0$((RANK % 3 * 3))" # so that the end lasts long enough for a fault to strike in it
