"""The CUDA back end. Only `kernels` needs the compiler, and only `runtime` needs a GPU."""
