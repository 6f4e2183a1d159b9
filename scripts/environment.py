"""The virtual environment that the scripts share. They make it on first use."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".venv"
PYTHON = FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def enter(extras: str = "", stay: bool = False) -> None:
    """Install the project with these extras, and run the calling script again inside the environment."""
    sys.path.insert(0, str(ROOT))
    if stay:  # the project need not be installed
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if stay or os.environ.get("ORTREDUCE_ENTERED") == str(FOLDER):
        return
    stamp, project = FOLDER / f"installed-{extras}", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != project:
        print(f"Installing into {FOLDER} ...", flush=True)
        if not PYTHON.exists():
            venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
        # Little of PyTorch and its like is ever imported, so compiling all of it would only add to the wait.
        install = [PYTHON, "-m", "pip", "install", "-q", "--no-compile", "-e", f".[{extras}]" if extras else "."]
        subprocess.run(install, cwd=ROOT, check=True)
        stamp.write_bytes(project)
    # Without bytecode, each of our many processes would compile all that it imports anew.
    variables = {**os.environ, "ORTREDUCE_ENTERED": str(FOLDER), "PYTHONDONTWRITEBYTECODE": ""}
    sys.exit(subprocess.call([PYTHON, *sys.argv], env=variables))
