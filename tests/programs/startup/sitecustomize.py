"""Spares the tests' jobs the full collections that take a tenth of PyTorch's import.

After that import a short job has none anyway, as they wait for the heap to grow by a quarter.
"""

import gc
from pathlib import Path

gc.set_threshold(*gc.get_threshold()[:2], 1000)

# This file hides the simulator's own.
hidden = Path(__file__).parents[3] / "cuda-stubs/python/sitecustomize.py"
exec(compile(hidden.read_text(), hidden, "exec"))
