"""One GPU as a rank of an emulated cluster. `python -m benchmarks.one_gpu.race --help` lists the options."""
