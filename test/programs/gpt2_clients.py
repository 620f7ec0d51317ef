"""Sends the GPT-2 server rounds of 200 requests at once, of which a third hang up, and kills workers meanwhile.

The arguments are its port, its pid, and JSON of the right continuation for each prompt and of how many tokens that has.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import httpx

port, server, (expected, tokens) = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
PROMPTS = list(expected)


async def healthy(client):
    """Waits until the workers are, and have no requests left. Returns their pids."""
    while True:
        response = await client.get("/health")
        if response.status_code == 200 and not any(worker["requests"] for worker in response.json()):
            return [worker["pid"] for worker in response.json()]
        await asyncio.sleep(0.1)


async def request(client, number, ended):
    prompt, hangs_up, text = PROMPTS[number % len(PROMPTS)], number % 3 == 0, ""
    query = {"prompt": prompt, "tokens": 1000 if hangs_up else tokens}  # too many to finish, unless it is cancelled
    async with client.stream("GET", "/generate", params=query) as response:
        if response.status_code == 503:
            return json.loads(await response.aread())["detail"]
        async for line in response.aiter_lines():
            piece = json.loads(line)
            if hangs_up:
                return "hung up"
            if "error" in piece:
                return piece["error"]
            if "done" in piece:
                assert text == expected[prompt], (text, expected[prompt])
                ended.release()
                return "right"
            text += piece["text"]
    raise AssertionError("the answer just stopped")


async def play(client, kill=None):
    """The outcomes of one round, and the resident megabytes of the server and its workers afterwards."""
    pids, ended = await healthy(client), asyncio.Semaphore(0)
    requests = asyncio.gather(*(request(client, number, ended) for number in range(200)))
    if kill is not None:
        for _ in range(20):
            await ended.acquire()
        os.kill(pids[kill], signal.SIGKILL)
    outcomes, now = await requests, await healthy(client)
    assert [rank for rank, pid in enumerate(now) if pid != pids[rank]] == ([] if kill is None else [kill])
    pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in (server, *now)]
    return set(outcomes), [count * os.sysconf("SC_PAGESIZE") / 1e6 for count in pages]


async def main():
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits, trust_env=False
    ) as client:
        outcomes, _ = await play(client, kill=0)
        errors = outcomes - {"right", "hung up"}
        assert errors and all("rank 0" in error for error in errors), errors
        outcomes, _ = await play(client, kill=1)
        assert outcomes == {"right", "hung up"}, outcomes
        _, before = await play(client)  # the new worker has not served a whole round before
        for _ in range(4):
            outcomes, after = await play(client)
            assert outcomes == {"right", "hung up"}, outcomes
        # The caches of one round's requests are 50 MB on each worker, and what malloc keeps varies by about 30.
        assert all(new - old < 75 for old, new in zip(before, after, strict=True)), (before, after)
        print(before, after)


asyncio.run(main())
