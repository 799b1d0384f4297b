"""Runs every GPU test and benchmark from a checkout, with nothing installed, and prints one table."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT / "src"))


def main():
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu_check needs a GPU, and torch sees none")
    from benchmarks import gpu, gpu_cache, serving

    start, command = time.monotonic(), [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda"]
    command += ["--show-capture=no", "--disable-warnings", "-n", str(min(8, os.cpu_count()))]
    tests = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if tests.returncode:
        print(tests.stdout + tests.stderr)
    gpu.report()
    gpu_cache.report(16)  # GiB; the largest tables take minutes to pin and fill
    serving.report_gpu()
    print(f"tests: {tests.stdout.splitlines()[-1]}; {time.monotonic() - start:.0f} s in all")
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
