"""A few steps of DeepSpeed with ZeRO's second stage, on GPUs or else on the CPU."""

import deepspeed
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 2},
}

# On CPUs, DeepSpeed would first spend minutes compiling an allreduce that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
data = torch.utils.data.TensorDataset(torch.randn(32, 8))
engine, _, batches, _ = deepspeed.initialize(
    model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.1), training_data=data, config=CONFIG
)
for (batch,) in batches:
    loss = engine(batch.to(engine.device)).square().mean()
    engine.backward(loss)
    engine.step()
print("weights", round(sum(p.double().sum().item() for p in model.parameters()), 4))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
