import subprocess
import sys

import pytest

from fedtide.experiment import code

TASK = """
from beside import SCALE

class Squares:
    def __len__(self):
        return 3

    def __getitem__(self, n):
        return SCALE * n * n + {offset}
"""
PROGRAM = """
import sys
from fedtide.experiment import code
from torch.utils.data import ConcatDataset, DataLoader

data = ConcatDataset(code.find(f"{file}:Squares", "task.name")() for file in sys.argv[2:])
print(list(DataLoader(data, None, num_workers=1, multiprocessing_context=sys.argv[1])))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_loaders_workers_import_files_of_any_name(method, tmp_path):
    files = ["first/task.py", "second/task.py", "second/my task.v2.py"]
    for offset, name in enumerate(files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(TASK.format(offset=offset))
    (tmp_path / "first/beside.py").write_text("SCALE = 10")
    command = [sys.executable, "-c", PROGRAM, method, *files]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[0, 10, 40, 1, 11, 41, 2, 12, 42]\n"


def test_a_file_that_is_loaded_again_shows_its_edits_and_adds_nothing_to_the_path(tmp_path):
    file = tmp_path / "task.py"
    file.write_text("def answer(): return 1")
    assert code.find(f"{file}:answer", "task.name")() == 1
    before = list(sys.path), list(sys.meta_path)
    file.write_text("def answer(): return 22")
    assert code.find(f"{file}:answer", "task.name")() == 22
    assert (sys.path, sys.meta_path) == before
