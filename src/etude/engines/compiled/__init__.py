"""The backend for x86 CPUs, on the C kernels in ../c/, and the update's pass that reuses its activations."""
