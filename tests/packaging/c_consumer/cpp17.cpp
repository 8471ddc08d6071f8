#include <gradwire/gradwire.h>

#ifndef __clang_analyzer__  // The linter reads all files as C++20.
static_assert(__cplusplus == 201703L, "gradwire::c leaves a trainer its language standard");
#endif
