"""Measurements of torch_cudagraph_ext. Each command needs a GPU and takes ``--help``.

python -m benchmarks            eight workloads, beside eager and the other ways to use graphs
python -m benchmarks.controls   node controls, statistics, fallbacks and guards
python -m benchmarks.sweep      public architectures, wrapped without a change to their code
"""
