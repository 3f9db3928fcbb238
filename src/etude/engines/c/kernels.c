/* All the fp32 kernels for a CPU, as one unit. kernels.py compiles and loads it. */
#include "backward.h"
#include "matmul.h"
