"""How gpuwatch is packaged: by scripts/package, and by pip through `backend`.

pip may run `backend`, and the modules that it imports, on Python 3.9.
"""
