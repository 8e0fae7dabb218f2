"""Write the typed message classes for fleet.proto. With --check, fail if the committed ones are stale."""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def generate(into: Path) -> None:
    plugins = Path(sys.executable).parent
    command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={HERE}"]
    command += [f"--plugin={plugins / 'protoc-gen-mypy'}", f"--python_out={into}", f"--mypy_out=quiet:{into}"]
    subprocess.run([*command, "fedtide_proto/wire/fleet.proto"], check=True)


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        for fresh in Path(folder).glob("*/*/*"):
            committed = HERE / fresh.relative_to(folder)
            if not committed.exists() or committed.read_bytes() != fresh.read_bytes():
                sys.exit(f"{committed} is stale. Run `make stubs`.")


if __name__ == "__main__":
    if "--check" in sys.argv:
        check()
    else:
        generate(HERE)
