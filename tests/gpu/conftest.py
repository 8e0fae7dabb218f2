"""These tests need a GPU. Without CUDA, tests/test_fake_gpu.py runs them on the fake one."""

import os

import torch

if os.environ.get("FEDTIDE_FAKE_GPU"):
    from support import fake_gpu

    fake_gpu.install()
elif not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]
