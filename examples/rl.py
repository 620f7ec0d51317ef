"""Reinforcement learning with two roles: generators balance poles, and trainers learn from that with DDP.

    muster run --role trainer=2 --role generator=2 --until trainer --max-restarts 3 examples/rl.py

Kill a generator while it runs. Its role starts again, the trainers keep their state, and the reward goes on rising.
"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import muster

EPISODES, MAX_STEPS, DISCOUNT = 32, 200, 0.98


def advance(state: Tensor, action: Tensor) -> Tensor:
    """20 ms in the life of carts with a pole on top, each pushed to the left or right."""
    _, speed, angle, spin = state.T
    push = (20 * action - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    twist = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - angle.cos() ** 2 / 11))
    return state + 0.02 * torch.stack([speed, push - twist * angle.cos() / 22, spin, twist], dim=1)


@torch.no_grad()
def play(policy: nn.Module) -> Tensor:
    """A row for each step of some episodes: its state, action and discounted return. Each step earns 1."""
    state, standing = torch.rand(EPISODES, 4) / 10 - 0.05, torch.ones(EPISODES, dtype=torch.bool)
    steps, masks = [], []
    while standing.any() and len(steps) < MAX_STEPS:
        action = Categorical(logits=policy(state)).sample()
        steps.append(torch.column_stack([state, action]))
        masks.append(standing)
        state = advance(state, action)
        standing = standing & (state[:, 0].abs() < 2.4) & (state[:, 2].abs() < 0.21)
    played = torch.stack(masks)
    steps_left = played.flip(0).cumsum(0).flip(0)
    return torch.column_stack([torch.stack(steps)[played], (1 - DISCOUNT ** steps_left[played]) / (1 - DISCOUNT)])


def bridge() -> muster.Group:
    """The same group each time, until it has failed."""
    group = muster.bridge("weights", trainer=[0], generator=None)
    assert group
    return group


def generate(policy: nn.Module) -> None:
    torch.seed()
    print(f"generator {muster.rank()} is pid {os.getpid()}")
    weights = parameters_to_vector(policy.parameters()).detach()
    while True:  # until muster ends the job
        with contextlib.suppress(muster.RankDied):
            group = bridge()
            group.broadcast(weights)
            vector_to_parameters(weights, policy.parameters())
            group.gather_object(play(policy))


def collect(policy: nn.Module) -> Tensor:
    """Trainer 0 sends the weights, and gets back what the generators have played with them."""
    while True:
        try:
            group = bridge()
            group.broadcast(parameters_to_vector(policy.parameters()).detach())
            rows = torch.cat(group.gather_object(torch.empty(0, 6)) or [])
        except muster.RankDied as error:
            print(error)
        else:
            print(f"reward {len(rows) / (EPISODES * (group.size - 1)):.1f}")
            return rows


def train(policy: nn.Module, rounds: int) -> None:
    dist.init_process_group("gloo")
    model, optimizer = DistributedDataParallel(policy), torch.optim.Adam(policy.parameters(), lr=0.005)
    for _ in range(rounds):
        rows = muster.world().broadcast_object(collect(policy) if muster.rank() == 0 else None)
        mine = rows[muster.rank() :: muster.world_size()]
        states, actions, returns = mine[:, :4], mine[:, 4], mine[:, 5]
        advantages = (returns - returns.mean()) / returns.std()
        optimizer.zero_grad()
        (-Categorical(logits=model(states)).log_prob(actions) * advantages).mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
    if muster.role() == "trainer":
        train(network, rounds=int(sys.argv[1]) if sys.argv[1:] else 60)
    else:
        generate(network)
