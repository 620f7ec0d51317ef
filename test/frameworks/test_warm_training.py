"""Real training programs compute the same warm as cold."""

import re

import pytest

import beds
from harness import EXAMPLES


def both(muster, bed, script, **options):
    python = beds.python(bed)
    flags = "-n", 2, "--label", "always"
    jobs = [muster.start("run", *flags, *warm, python, script, **options) for warm in ([], ["--warm"])]
    return [job.wait(timeout=250) for job in jobs]


def test_the_ddp_example(muster):
    cold, warm = both(muster, "torch", EXAMPLES / "ddp_digits.py")
    assert "test loss" in cold.stdout and (warm.stdout, warm.said) == (cold.stdout, [])


@pytest.mark.parametrize(
    ("script", "left_out"), [("train_hf.py", []), ("train_lightning.py", ["lightning"])], ids=["hf", "lightning"]
)
def test_trainers_give_equal_losses_and_log_on_rank_0_alone(muster, script, left_out):
    cold, warm = both(muster, "models", EXAMPLES / script, env={"HF_HUB_OFFLINE": 1})
    results = [
        sorted(re.findall(r"^\[\d\] (?:loss|weights|begins).*", job.stdout, re.MULTILINE)) for job in (cold, warm)
    ]
    assert results[0] == results[1] and warm.stdout.count("[0] loss") == 3
    assert [line.split()[1] for line in warm.lines if line.startswith("[1]")] == ["weights"]
    assert re.findall(r"imports (\w+) cold|starting cold", warm.stderr) == left_out


def test_torchs_threads_random_numbers_and_loader_workers(muster):
    script = muster.script("""
        import os
        os.environ["OMP_NUM_THREADS"] = "2"
        import sys, torch
        if __name__ == "__main__":
            print("unseeded", torch.rand(1).item(), "torch._dynamo" in sys.modules)
            torch.manual_seed(0)
            print("same", torch.get_num_threads(), (torch.rand(300, 300) @ torch.rand(300, 300)).sum().item())
            for method in ("fork", "spawn")[: 2 - int(os.environ["RANK"])]:
                loader = torch.utils.data.DataLoader(range(4), 1, True, num_workers=1, multiprocessing_context=method)
                print("same", [batch.item() for batch in loader])
    """)
    cold, warm = both(muster, "torch-old", script)
    same = [[line for line in job.lines if "same" in line] for job in (cold, warm)]
    assert len(same[0]) == 5 and same[0] == same[1] and warm.said == []
    assert len(set(re.findall(r"unseeded (\S+) True", warm.stdout))) == 2
