"""The benchmarks. ``python -m benchmarks --help`` lists them, and README.md gives the method."""
