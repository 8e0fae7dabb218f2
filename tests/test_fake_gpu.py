import os
import subprocess
import sys
from pathlib import Path


def test_the_gpu_tests_pass_on_the_fake_device():
    """It changes torch for good, so it gets a process of its own."""
    tests = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests / "gpu"],
        env=os.environ | {"FEDTIDE_FAKE_GPU": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
