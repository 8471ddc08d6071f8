// The implementation of <gradwire/gradwire.h>, for build systems. They choose its parts with -D.

#define GRADWIRE_IMPLEMENTATION
#include "gradwire/gradwire.h"
