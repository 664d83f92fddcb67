"""``python -m simulator MODULE [ARGUMENT ...]``, or ``SCRIPT.py``: run it on the simulated GPUs."""

import runpy
import sys

import simulator

if not sys.argv[1:]:
    sys.exit(__doc__)
try:
    simulator.start()
except simulator.Unavailable as reason:
    print(f"Error: {reason}.", file=sys.stderr)
    sys.exit(77)  # as test drivers have it: skipped
del sys.argv[0]
if sys.argv[0].endswith(".py"):
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
