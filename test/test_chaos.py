"""A sample of the chaos harness's seeds. `make chaos` plays a thousand."""

from concurrent.futures import ThreadPoolExecutor

import beds
from chaos.lane import Lane
from chaos.trial import GANG_PACKAGE

SEEDS, LANES = range(24), 4


def test_the_promises_hold_under_faults(go_program):
    beds.unshare()
    for program in "ip", "nsenter", "ssh", "ssh-keygen", "sshd":
        beds.program(program)
    go_program(GANG_PACKAGE)

    def play(seeds):
        with Lane() as lane:
            return [lane.play(seed) for seed in seeds]

    with ThreadPoolExecutor(LANES) as threads:
        outcomes = [one for some in threads.map(play, [SEEDS[i::LANES] for i in range(LANES)]) for one in some]
    failures = ["\n".join([*outcome["broken"], outcome["history"]]) for outcome in outcomes if outcome["broken"]]
    assert not failures, "\n\n".join(failures)
    assert sum(len(outcome["faults"]) for outcome in outcomes) >= len(SEEDS) / 2
