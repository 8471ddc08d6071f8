# Where the headers are, seen from a checkout. An install has a file of its own.
get_filename_component(gradwire_INCLUDE_DIR "../include" ABSOLUTE BASE_DIR "${CMAKE_CURRENT_LIST_DIR}")
