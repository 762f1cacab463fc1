"""An accelerator, emulated over vLLM's CPU build. Only a driver's and kernels' work is replaced."""
