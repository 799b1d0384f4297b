"""Installs embank in new virtual environments, with no compiler in reach, and runs its main jobs from each.

It tries the wheel and the git URL of the last commit, each with two sets of versions: those that requirements.txt pins,
and the oldest that pyproject.toml allows. On Linux, PyPI's torch is a CUDA build of several GB. To get CPU builds, set
PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ",".join(PROJECT["optional-dependencies"])


class Environment:
    """Its PATH has only its own programs and git, and it sees nothing of the checkout."""

    def __init__(self, folder, constraints):
        self.folder, programs = folder, folder / "venv" / "bin"
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        (programs / "git").symlink_to(shutil.which("git"))
        (folder / "constraints.txt").write_text(constraints)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA_"))}
        self._variables = inherited | {"PATH": str(programs), "CC": "none", "CXX": "none"}

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=self._variables, capture_output=True, text=True)
        require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return done.stdout

    def install(self, requirement):
        self.run("pip", "install", "--only-binary=:all:", "--constraint=constraints.txt", requirement)


def require(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def oldest_versions():
    ranges = [*PROJECT["dependencies"], *(one for extra in PROJECT["optional-dependencies"].values() for one in extra)]
    return "\n".join(re.sub(r"(\[.*\])?>=", "==", one) for one in ranges)


def build_wheel(folder):
    Environment(folder, "").run("pip", "wheel", "--no-deps", ROOT)
    (wheel,) = folder.glob("embank-*-py3-none-any.whl")
    return wheel.as_uri()


def git_url():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{commit}".replace("://", "://localhost", 1)  # older pips want a host


def check(environment, url):
    run, folder = environment.run, environment.folder
    environment.install(f"embank @ {url}")  # the library must work without any extra
    place, torch = run("python", "-c", "import embank, torch; print(embank.__file__, torch.__version__)").rsplit(" ", 1)
    require(Path(place).resolve().is_relative_to(folder.resolve()), f"embank came from {place}")
    run("python", "-c", re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0])

    environment.install(f"embank[{EXTRAS}] @ {url}")
    run("pip", "check")
    require("--report" in run("embank", "train", "--help"), "--help lacks an option")
    auc = json.loads(run("embank", "train", "--json", "--report=run.png", "--metrics-port=0"))["auc"]
    require(auc > 0.75, f"embank train reached an AUC of only {auc}")
    require((folder / "run.png").read_bytes().startswith(b"\x89PNG"), "the report is no PNG")
    require("moved to disk" in run("embank", "demo", "--rows=20000", "--steps=80"), "the demo's replica did not move")
    return f"torch {torch.strip()}, AUC {auc:.4f}"


def main():
    versions = {"pinned": (ROOT / "requirements.txt").read_text(), "oldest": oldest_versions()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=versions, help="one set of versions")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory(prefix="embank-install-") as built:
        urls = {"wheel": build_wheel(Path(built)), "git URL": git_url()}
        for name in [only] if only else versions:
            for kind, url in urls.items():
                print(f"The {kind}, with the {name} versions: ", end="", flush=True)
                with tempfile.TemporaryDirectory(dir=built) as folder:
                    print(check(Environment(Path(folder), versions[name]), url), flush=True)


if __name__ == "__main__":
    main()
