#pragma once

// Meson and CMake read the version from here.
// NOLINTBEGIN(*-macro-to-enum,*-macro-usage): #if can test only macros
#define GRADWIRE_VERSION_MAJOR 0
#define GRADWIRE_VERSION_MINOR 2
#define GRADWIRE_VERSION_PATCH 0
// NOLINTEND(*-macro-to-enum,*-macro-usage)
