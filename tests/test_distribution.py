import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = [path.parent for path in (*ROOT.glob("*/fedtide_*/__init__.py"), ROOT / "fedtide/__init__.py")]


def test_the_wheel_holds_every_file_of_the_five_packages_and_nothing_else(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = {(package, path) for package in PACKAGES for path in package.rglob("*") if path.is_file()}
    assert len(PACKAGES) == 5
    assert packed == {
        str(path.relative_to(package.parent)) for package, path in files if path.suffix != ".pyc"
    }
