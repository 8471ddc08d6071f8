#include <gradwire/gradwire.h>

static_assert(__cplusplus == 201703L, "gradwire::c leaves a trainer its language standard");
