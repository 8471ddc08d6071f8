# For consumers, through FetchContent or add_subdirectory. gradwire's own programs and tests are built by Meson.
cmake_minimum_required(VERSION 3.18)
project(gradwire LANGUAGES CXX)

# A later find_package(gradwire COMPONENTS ...) finds this copy.
set(gradwire_DIR "${CMAKE_CURRENT_LIST_DIR}/cmake" CACHE PATH "The folder of gradwire-config.cmake" FORCE)
find_package(gradwire CONFIG REQUIRED)
