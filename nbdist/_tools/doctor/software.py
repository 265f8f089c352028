"""Checks what is installed."""

from __future__ import annotations

import contextlib
import platform
import shlex
import sys
from importlib import metadata
from pathlib import Path

from nbdist._tools.doctor.verdict import Verdict
from nbdist._version import VERSION

_SHOWN = ("torch", "ipython", "ipykernel", "ipyparallel")
_LAB_EXTENSIONS = {"anywidget": "anywidget", "jupyterlab_widgets": "@jupyter-widgets/jupyterlab-manager"}


def versions() -> Verdict:
    from packaging.requirements import Requirement

    found = ", ".join([f"nbdist {VERSION}", f"Python {platform.python_version()}", *map(_named, _SHOWN)])
    if _installed("nbdist") is None:
        return Verdict("warning", f"{found}. nbdist runs from a folder.", "Install it, to have its needs checked.")
    declared = map(Requirement, metadata.requires("nbdist") or ())
    needs = [need for need in declared if need.marker is None or need.marker.evaluate({"extra": ""})]
    unmet = [n for n in needs if not ((has := _installed(n.name)) and n.specifier.contains(has, prereleases=True))]
    if unmet:
        problems = "; ".join(f"needs {need}, but has {_named(need.name)}" for need in unmet)
        command = shlex.join([sys.executable, "-m", "pip", "install", *map(str, unmet)])
        return Verdict("failed", f"nbdist {problems}.", f"Run `{command}`, and restart the kernel.")
    return Verdict("ok", found)


def widgets() -> Verdict:
    from jupyter_core.paths import jupyter_path

    found = f"{_named('ipywidgets')}, {_named('anywidget')}"
    otherwise = "Until then, `%config NBDist.widgets = 'never'` shows plain HTML."
    try:
        import anywidget  # noqa: F401
    except Exception as error:
        finding = f"{found}: they cannot be imported ({type(error).__name__}: {error})."
        return Verdict("warning", finding, f"Run `pip install --upgrade anywidget`. {otherwise}")
    if "google.colab" in sys.modules:
        return Verdict("ok", f"{found}, on Colab")
    folders = [Path(folder) for folder in jupyter_path("labextensions")]
    missing = [name for name, path in _LAB_EXTENSIONS.items() if not any((f / path).is_dir() for f in folders)]
    if missing:
        return Verdict(
            "warning",
            f"{found}, but JupyterLab's side of {' and '.join(missing)} was not found.",
            f"Run `pip install {' '.join(missing)}` where the Jupyter server is installed, and reload the page. "
            + otherwise,
        )
    return Verdict("ok", f"{found}, with their JupyterLab extensions (a server in another environment needs its own)")


def _installed(name: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def _named(name: str) -> str:
    version = _installed(name)
    return f"{name} {version}" if version else f"no {name}"
