#pragma once

// All of gradwire that needs nothing but the standard library. mpi.hpp adds the MPI backend.

#include "gradwire/comm/launcher.hpp"
#include "gradwire/comm/ring.hpp"
#include "gradwire/comm/threads.hpp"
#include "gradwire/compress/any_codec.hpp"
#include "gradwire/compress/chain.hpp"
#include "gradwire/compress/dense.hpp"
#include "gradwire/compress/float16.hpp"
#include "gradwire/compress/quantize.hpp"
#include "gradwire/compress/sparse.hpp"
#include "gradwire/compress/spec.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/device/host.hpp"
#include "gradwire/optim/adam.hpp"
#include "gradwire/optim/any_optimizer.hpp"
#include "gradwire/optim/schedule.hpp"
#include "gradwire/optim/sgd.hpp"
#include "gradwire/sync/data_parallel.hpp"
#include "gradwire/sync/gradient_sync.hpp"
#include "gradwire/train/trainer.hpp"
