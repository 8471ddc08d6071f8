// The implementation of <gradwire/gradwire.h> with tensors on a GPU. Build systems add other parts with -D.

#define GRADWIRE_IMPLEMENTATION
#define GRADWIRE_WITH_CUDA 1
#include "gradwire/gradwire.h"
