"""The device itself: kernels, graphs, shared memory and collectives."""
