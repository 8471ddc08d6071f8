// Beside doors.cpp, this finds what a header defines without `inline`.

#include <gradwire/io.hpp>
#include <gradwire/mpi.hpp>
#include <gradwire/muon.hpp>
#include <gradwire/tcp.hpp>
