"""A few steps of Hugging Face's Trainer. Only rank 0 should log."""

import logging
import os

os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

logger = logging.getLogger(__name__)


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **_):
        if state.is_world_process_zero and "loss" in logs:
            print("loss", logs["loss"])


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
arguments = TrainingArguments(
    "out", max_steps=3, logging_steps=1, use_cpu=True, ddp_backend="gloo", disable_tqdm=True, save_strategy="no"
)
Trainer(model, arguments, train_dataset=data, callbacks=[Log]).train()
print("weights", sum(p.double().sum().item() for p in model.parameters()))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
