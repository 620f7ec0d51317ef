"""The GPT-2 examples, against the transformers library."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import beds
from beds.network import Network
from beds.slurm import Slurm
from harness import EXAMPLES, PATIENCE, REPOSITORY

MODEL = beds.ROOT / "models/distilgpt2"
PROMPTS = ["The meaning of life is", "In 1969, the naïve café owner"]
TOKENS = 16

REFERENCE = """
import sys, tokenizers, torch, transformers
folder, count, *prompts = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
model = transformers.GPT2LMHeadModel.from_pretrained(folder)
for prompt in prompts:
    tokens = model.generate(torch.tensor([tokenizer.encode(prompt).ids]), max_new_tokens=int(count), do_sample=False)
    print(tokenizer.decode(tokens[0].tolist()))
"""


def reference(tokens, prompts):
    command = [beds.python("models"), "-c", REFERENCE, MODEL, str(tokens), *prompts]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE).stdout


@pytest.fixture(scope="module")
def expected():
    return reference(TOKENS, PROMPTS)


@pytest.fixture
def example():
    return [beds.python("models"), str(EXAMPLES / "gpt2.py"), f"--model={MODEL}", f"--tokens={TOKENS}", *PROMPTS]


@pytest.mark.parametrize("size", [1, 2])
def test_as_a_plain_program(muster, example, expected, size):
    assert muster.spawn(*example, "-n", size).wait().stdout == expected


def test_a_killed_worker_reloads_only_its_shard(muster, example, expected):
    driver = muster.spawn(*example, "-n", 3)
    driver.expect(f"{PROMPTS[0]}.")
    [worker] = [pid for pid in muster.processes() if b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes()]
    os.kill(worker, signal.SIGKILL)
    assert driver.wait().stdout == expected and "reloading ranks [1]" in driver.stderr


def test_under_drive(muster, example, expected):
    assert muster.run("drive", "-n", 4, *example).stdout == expected


def test_on_two_nodes_of_slurm(muster, example, expected):
    with Network() as net, Slurm(net) as slurm:
        command = [*net.enter(net.controller), "srun", "-N2", "muster", "drive", "-n", 4, *example]
        assert muster.spawn(*command, env={"SLURM_CONF": slurm.conf}).wait().stdout == expected


def test_the_server_under_many_clients_and_killed_workers(muster):
    prompts, tokens, python = ["The meaning of life", "Once upon a"], 4, beds.python("models")
    texts = dict(zip(prompts, reference(tokens, prompts).splitlines(), strict=True))
    right = json.dumps([{prompt: text.removeprefix(prompt) for prompt, text in texts.items()}, tokens])
    server = muster.spawn(python, EXAMPLES / "gpt2_server.py", f"--model={MODEL}", "--port=0")
    [port] = server.expect(r"running on http://127.0.0.1:(\d+)")
    muster.spawn(python, REPOSITORY / "test/programs/gpt2_clients.py", port, server.pid, right).wait(
        timeout=3 * PATIENCE
    )
    server.signal(signal.SIGINT)
    server.wait()
