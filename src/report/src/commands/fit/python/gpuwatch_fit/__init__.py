"""Takes a simulated job through all its phases quickly. It runs inside the job, on Python 3.9 on.

`source` rewrites the job's own code so that `loops` can cut it short and `branches` can steer it,
and `frameworks` does the same for trainers. `batches` finds the largest input. `values` decides
what the job reads from the GPU, and `flow` where that matters. `notes` tells `gpuwatch fit`.
"""
