"""The compiled filter: the traced step, cut into routines, under a kernel for the CPU or for CUDA."""
