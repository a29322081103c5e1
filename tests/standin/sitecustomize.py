"""With this folder on PYTHONPATH, a process that imports CuPy gets it over the stand-in."""

import sys


class BeforeCuPy:
    def find_spec(self, name, path, target=None):
        if name == "cupy":
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            import cuda_standin

            cuda_standin.install()


sys.meta_path.insert(0, BeforeCuPy())
