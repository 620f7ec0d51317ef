"""GPT-2, tensor-parallel, behind FastAPI. gpt2.py has the model.

    pip install numpy safetensors 'tokenizers<1' huggingface_hub fastapi uvicorn
    python examples/gpt2_server.py -n 2 --port 8000
    curl -N 'localhost:8000/generate?prompt=Once+upon+a+time&tokens=20'
    curl localhost:8000/health

Each request is an `async def` generator on rank 0, where any number of them overlap. The collectives are all in
`step`, a plain task that gives every request in the batch its next token. When a client hangs up, its generator is
cancelled and leaves the batch. When a worker dies, the pool is repaired; unless that was rank 0, the requests go on.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import logging
import os
from typing import Annotated

import gpt2
import uvicorn
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import muster

MAX_BATCH = 32


# In the workers.
@dataclasses.dataclass
class Request:
    tokens: list[int]
    limit: int  # of their number
    output: asyncio.Queue  # of new tokens, and then None


async def generate(key: int, tokens: list[int], limit: int):
    """A task on rank 0: yield None once the request has joined the batch, and then its tokens."""
    requests = muster.state.setdefault("requests", {})
    request = requests[key] = Request(tokens, limit, asyncio.Queue())
    try:
        yield None
        while (token := await request.output.get()) is not None:
            yield token
    finally:
        requests.pop(key, None)


def prepare(model: str) -> None:
    """A task: load a new worker's shard. The others drop their caches, which the new one lacks."""
    if "weights" not in muster.state:
        gpt2.load(model)
    muster.state["caches"] = {}


def step() -> bool:
    """A task: give each request of the batch one more token. Returns whether there was any."""
    config, requests = muster.state["config"], muster.state.get("requests", {})
    # Rank 0 decides who is in the batch, so that all ranks agree.
    batch = {key: request.tokens for key, request in itertools.islice(requests.items(), MAX_BATCH)}
    batch = muster.world().broadcast_object(batch)
    known = muster.state["caches"]
    caches = muster.state["caches"] = {key: known.get(key) or gpt2.new_cache() for key in batch}
    if not batch:
        return False
    for key, token in zip(batch, gpt2.next_tokens(list(batch.values()), list(caches.values())), strict=True):
        if request := requests.get(key):
            if token != config["eos_token_id"]:
                request.tokens.append(token)
                request.output.put_nowait(token)
            if token == config["eos_token_id"] or len(request.tokens) >= request.limit:
                request.output.put_nowait(None)
                del requests[key]
    return True


def describe() -> dict:
    return {"pid": os.getpid(), "requests": len(muster.state.get("requests", ())), "ready": "weights" in muster.state}


# In the driver.
async def run_steps(pool: muster.Pool, model: str, wanted: asyncio.Event) -> None:
    """Step for as long as there are requests, and mend the pool when that fails."""
    mend = None
    while True:
        try:
            if mend:
                await asyncio.to_thread(mend)
                await pool.submit_async(prepare, model)
                mend = None
            wanted.clear()
            if not any(await pool.submit_async(step)):
                await wanted.wait()
        except muster.Error as error:
            logging.warning("%s", error)
            if mend:
                await asyncio.sleep(1)
            mend = pool.repair if isinstance(error, muster.RankDied) else pool.restart


def make_app(pool: muster.Pool, model: str) -> FastAPI:
    tokenizer = Tokenizer.from_file(str(gpt2.find(model, "tokenizer.json")))
    config = json.loads(gpt2.find(model, "config.json").read_text())
    first_rank, keys, wanted = pool.options(ranks=[0]), itertools.count(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI):
        await pool.submit_async(prepare, model)
        steps = asyncio.create_task(run_steps(pool, model, wanted))
        yield
        steps.cancel()

    app = FastAPI(lifespan=lifespan)

    async def lines(stream: muster.Stream):
        text = DecodeStream(skip_special_tokens=False)  # a character may span tokens
        try:
            async for _, token in stream:  # a hang-up ends this loop, and so cancels the task
                yield json.dumps({"text": text.step(tokenizer, token) or ""}) + "\n"
            yield json.dumps({"done": True}) + "\n"
        except muster.Error as error:
            yield json.dumps({"error": str(error)}) + "\n"

    @app.get("/generate")
    async def complete(prompt: str, tokens: Annotated[int, Query(ge=1)] = 20) -> StreamingResponse:
        """Lines of JSON: the text in pieces, and then "done" or "error"."""
        given = tokenizer.encode(prompt).ids or [config["bos_token_id"]]
        if len(given) + tokens > config["n_positions"]:
            raise HTTPException(422, f"the prompt and the answer may have {config['n_positions']} tokens together")
        stream = first_rank.stream(generate, next(keys), given, len(given) + tokens)
        try:
            await anext(stream)
        except muster.Error as error:
            raise HTTPException(503, str(error)) from None
        finally:
            wanted.set()
        return StreamingResponse(lines(stream), media_type="application/x-ndjson")

    @app.get("/health")
    async def health() -> list[dict]:
        try:
            workers = await pool.options(timeout=30).submit_async(describe)
        except muster.Error as error:
            wanted.set()  # the next step finds the fault
            raise HTTPException(503, str(error)) from None
        if not all(worker["ready"] for worker in workers):
            raise HTTPException(503, "a new worker is loading the model")
        return workers

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-n", "--ranks", type=int, help="(under `muster drive` the job's, else 2)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name at Hugging Face, or a folder")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    with muster.Pool(args.ranks or (None if "MUSTER_JOB" in os.environ else 2)) as pool:
        uvicorn.run(make_app(pool, args.model), port=args.port, access_log=False)


if __name__ == "__main__":
    main()
