"""What the programs of test_gpu.py share. DEVICE is cuda, or else cpu, where gloo stands in for NCCL."""

import datetime
import os

import torch
import torch.distributed as dist

RANK, LOCAL_RANK = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cpu")
if os.environ["DEVICE"] == "cuda":
    DEVICE = torch.device("cuda", LOCAL_RANK % torch.cuda.device_count())
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets two ranks have one GPU only if it takes them for two hosts.
        os.environ |= {"NCCL_HOSTID": f"rank-{RANK}", "NCCL_SOCKET_IFNAME": "lo"}
    torch.cuda.set_device(DEVICE)


class LikeNCCL(torch._C._distributed_c10d.Backend):
    """gloo under the name of torch 2.16's NCCL backend, so that torch itself records its calls as it does NCCL's."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "nccl2"

    def allreduce(self, tensors, options):
        return self.gloo.allreduce(tensors, options)


def init(seconds=600, cpu_backend="gloo"):
    if cpu_backend == "like_nccl":
        dist.Backend.register_backend(cpu_backend, LikeNCCL, devices=["cpu"])
    backend = "nccl" if DEVICE.type == "cuda" else cpu_backend
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=seconds))


def total(number):
    tensor = torch.tensor([float(number)], device=DEVICE)
    dist.all_reduce(tensor)  # reduce
    return int(tensor.item())
