"""Speed, memory and quality benchmarks. `python -m benchmarks --help` lists them."""
