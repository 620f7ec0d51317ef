"""Tensor-parallel text generation with GPT-2, in numpy.

    pip install numpy safetensors 'tokenizers<1' huggingface_hub
    python examples/gpt2.py -n 2 "The meaning of life is" "Once upon a time"
    muster drive -n 4 examples/gpt2.py
    srun -N 2 muster drive -n 4 examples/gpt2.py

This program is the driver. Each rank of its pool loads a share of the attention heads, of the MLP's columns and of the
vocabulary, and keeps it from prompt to prompt. Two allreduces in each layer add up the ranks' parts.
Kill a worker, and the text goes on: a new one loads that share, and the others keep theirs.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import safetensors
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import muster


def find(model: str, file: str) -> Path:
    if Path(model).is_dir():
        return Path(model, file)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, file))


def share(count: int, width: int = 1) -> slice:
    """This rank's part of `count` things that are each `width` wide."""
    rank, size = muster.rank(), muster.world_size()
    return slice(count * rank // size * width, count * (rank + 1) // size * width)


def load(model: str) -> None:
    """A task: read this rank's shard of the weights."""
    config = json.loads(find(model, "config.json").read_text())
    width, head_width = config["n_embd"], config["n_embd"] // config["n_head"]
    heads, hidden = share(config["n_head"], head_width), share(config.get("n_inner") or 4 * width)
    qkv = [slice(heads.start + i * width, heads.stop + i * width) for i in range(3)]
    words = share(config["vocab_size"])

    with safetensors.safe_open(find(model, "model.safetensors"), "numpy") as file:
        weights = {}
        for key in file.keys():
            name, stored = key.removeprefix("transformer."), file.get_slice(key)
            if name.endswith(("attn.c_attn.weight", "attn.c_attn.bias")):
                part = np.concatenate([stored[..., columns] for columns in qkv], axis=-1)
            elif name.endswith(("mlp.c_fc.weight", "mlp.c_fc.bias")):
                part = stored[..., hidden]
            elif name.endswith("c_proj.weight"):
                part = stored[heads if ".attn." in name else hidden]
            elif name == "wte.weight":
                part = stored[words]
            elif ".ln_" in name or name.startswith(("ln_f", "wpe")) or name.endswith("c_proj.bias"):
                part = stored[:]
            else:
                continue
            weights[name] = part.astype(np.float32, copy=False)
    muster.state.update(config=config, weights=weights, first_word=words.start, head_width=head_width)


def normalize(x: np.ndarray, name: str) -> np.ndarray:
    w, epsilon = muster.state["weights"], muster.state["config"]["layer_norm_epsilon"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def fan_out(x: np.ndarray, name: str) -> np.ndarray:
    """A linear layer of which this rank has some columns, and so gets some of the outputs."""
    w = muster.state["weights"]
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def fan_in(x: np.ndarray, name: str) -> np.ndarray:
    """A linear layer of which this rank has some rows, and so gets one term of each output."""
    w = muster.state["weights"]
    y = x @ w[f"{name}.weight"]
    muster.world().all_reduce(y)
    return y + w[f"{name}.bias"]


def attend(qkv: np.ndarray, cache: list[np.ndarray]) -> np.ndarray:
    """Causal attention with this rank's heads. `cache` has their keys and values for the earlier tokens."""
    count, head_width = len(qkv), muster.state["head_width"]
    q, k, v = qkv.reshape(count, 3, -1, head_width).transpose(1, 2, 0, 3)  # each is (head, token, feature)
    if cache:
        k, v = np.concatenate([cache[0], k], axis=1), np.concatenate([cache[1], v], axis=1)
    cache[:] = k, v
    visible = np.tri(count, k.shape[1], k.shape[1] - count, dtype=bool)
    scores = np.where(visible, q @ k.transpose(0, 2, 1) / head_width**0.5, -np.inf)
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    return (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(count, -1)


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def new_cache() -> list[list[np.ndarray]]:
    """A sequence's keys and values, for each layer."""
    return [[] for _ in range(muster.state["config"]["n_layer"])]


def next_tokens(sequences: list[list[int]], caches: list[list[list[np.ndarray]]]) -> list[int]:
    """The likeliest next token of each sequence. The tokens that their caches lack go through the model together."""
    world, w, first_word = muster.world(), muster.state["weights"], muster.state["first_word"]
    cached = [cache[0][0].shape[1] if cache[0] else 0 for cache in caches]
    fresh = [range(start, len(tokens)) for start, tokens in zip(cached, sequences, strict=True)]
    ends = np.cumsum([len(positions) for positions in fresh])
    words = w["wte.weight"]
    rows = np.concatenate([tokens[start:] for start, tokens in zip(cached, sequences, strict=True)]) - first_word
    x = words.take(rows, axis=0, mode="clip") * ((rows >= 0) & (rows < len(words)))[:, None]
    world.all_reduce(x)  # one rank has each token's embedding, and the others zeros
    x += w["wpe.weight"][np.concatenate(fresh)]

    for i, layer in enumerate(zip(*caches, strict=True)):
        qkv = np.split(fan_out(normalize(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn"), ends[:-1])
        x += fan_in(np.concatenate(list(map(attend, qkv, layer))), f"h.{i}.attn.c_proj")
        x += fan_in(gelu(fan_out(normalize(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")), f"h.{i}.mlp.c_proj")

    logits, best = normalize(x[ends - 1], "ln_f") @ words.T, np.empty((world.size, 2, len(sequences)))
    world.all_gather(best, np.array([logits.max(1), first_word + logits.argmax(1)], dtype=np.float64))
    return [int(best[rank, 1, i]) for i, rank in enumerate(best[:, 0].argmax(0))]


def generate(tokens: list[int], count: int):
    """A task: continue the tokens greedily. Every rank learns each new one, and rank 0 streams it to the driver."""
    config, cache = muster.state["config"], new_cache()
    for _ in range(min(count, config["n_positions"] - len(tokens))):
        tokens += next_tokens([tokens], [cache])
        if tokens[-1] == config["eos_token_id"]:
            return
        if muster.rank() == 0:
            yield tokens[-1]


def complete(pool: muster.Pool, model: str, tokens: list[int], count: int):
    """Give `count` more tokens, though workers die."""
    tokens, end = list(tokens), len(tokens) + count
    while True:
        try:
            for _, token in pool.stream(generate, tokens, end - len(tokens)):
                tokens.append(token)
                yield token
            return
        except muster.RankDied as error:
            replaced = pool.repair()
            print(f"\n{error}\nreloading ranks {replaced}", file=sys.stderr)
            if replaced:
                pool.options(ranks=replaced).submit_sync(load, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["The meaning of life is", "Once upon a time"])
    parser.add_argument("-n", "--ranks", type=int, help="(under `muster drive` the job's, else 2)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name at Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate for each prompt")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(find(args.model, "tokenizer.json")))
    config = json.loads(find(args.model, "config.json").read_text())
    with muster.Pool(args.ranks or (None if "MUSTER_JOB" in os.environ else 2)) as pool:
        if pool.size > config["n_head"]:
            parser.error(f"the model has {config['n_head']} heads, too few for {pool.size} ranks")
        pool.submit_sync(load, args.model)
        for prompt in args.prompts:
            print(prompt, end="", flush=True)
            text = DecodeStream(skip_special_tokens=False)  # a character may span tokens
            tokens = tokenizer.encode(prompt).ids or [config["bos_token_id"]]
            for token in complete(pool, args.model, tokens, args.tokens):
                print(text.step(tokenizer, token) or "", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
