"""Prints what `muster doctor` wants to know of this Python, as lines of JSON. The argument is the number of GPUs.

It imports torch, which takes seconds, only where there are GPUs to try it on.
"""

import importlib.util
import json
import os
import platform
import runpy
import sys


def tell(**found: object) -> None:
    print(json.dumps(found), flush=True)


def main(gpus: int) -> None:
    tell(Python=platform.python_version())
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    path = os.path.join(os.path.dirname(spec.origin), "version.py")
    if not os.path.exists(path):
        return
    build = runpy.run_path(path)
    for_cuda = bool(build.get("cuda") or build.get("hip"))
    # The backends of other makers are packages of their own, beside a torch for the CPU.
    tell(Torch=build["__version__"], ForCPU=not for_cuda and importlib.util.find_spec("torch_npu") is None)
    if gpus and for_cuda:
        import torch

        torch.cuda.init()


main(int(sys.argv[1]))
