"""Prints torch's version and its site-packages, a line each, or says why the emulator cannot be built against it."""

import importlib.util
import runpy
import sys
from pathlib import Path

HEADERS = ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")


def refuse(problem):
    sys.exit(
        f"The GPU emulator needs torch's CUDA 13 wheel from PyPI, but {sys.executable} {problem}.\n"
        "Set PYTHON to an interpreter that has it, or run `make test-emulated`, which installs one."
    )


def main():
    spec = importlib.util.find_spec("torch")  # importing it would take seconds
    if spec is None or spec.origin is None:
        refuse("has no torch")
    site = Path(spec.origin).parents[1]
    build = runpy.run_path(str(site / "torch" / "version.py"))
    if not (build.get("cuda") or "").startswith("13."):
        refuse(f"has torch {build['__version__']}")
    if missing := [folder for folder in HEADERS if not (site / folder).is_dir()]:
        refuse(f"lacks {site / missing[0]}")
    print(build["__version__"], site, sep="\n")


if __name__ == "__main__":
    main()
