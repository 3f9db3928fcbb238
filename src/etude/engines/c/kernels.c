/* All the kernels for a CPU, as one unit. kernels.py compiles it for fp32 weights, or with BF16 defined. */
#include "backward.h"
#include "matmul.h"
