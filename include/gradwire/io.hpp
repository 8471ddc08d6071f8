#pragma once

// gradwire with checkpoints and logs. It needs nlohmann/json and a POSIX system.

#include "gradwire/gradwire.hpp"
#include "gradwire/io/checkpoints.hpp"
#include "gradwire/io/load_weights.hpp"
#include "gradwire/io/progress.hpp"
#include "gradwire/io/save.hpp"
#include "gradwire/io/save_weights.hpp"
#include "gradwire/io/tensorboard.hpp"
#include "gradwire/io/text_logs.hpp"
#include "gradwire/io/timeline.hpp"
