"""Turns the C++ blocks of Markdown pages into one source file: manual_to_cpp.py OUTPUT PAGE...

A block becomes the body of a function that has the names below, unless it says that it is at namespace or file scope.
An OUTPUT with "torch" in its name includes every header. One that ends with ".c" takes the blocks of C instead.
"""

import re
import sys
from pathlib import Path

PREAMBLE = """#include <gradwire/io.hpp>
#include <gradwire/muon.hpp>
#include <gradwire/nccl.cuh>
#include <gradwire/tcp.hpp>
#include <random>
#include <vector>
namespace gw = gradwire;
using Data = std::vector<float>;
extern gw::Threads world;
extern gw::Parameters<> params;
extern Data scores, weights, grads, bias, bias_grads, train_set, validation_set;
extern std::vector<long> counters;
extern cudaStream_t stream;
extern float *d_weights, *d_grads;
void update_weights();
void make_the_world_and_train();
"""

WITH_TORCH = """#include <torch/torch.h>
#include <gradwire/mpi.hpp>
#include <gradwire/torch.hpp>
extern torch::nn::Sequential net;
extern torch::Tensor images, labels;
"""

IN_C = """#include <gradwire/gradwire.h>
#include <stdio.h>
extern gradwire_error error;
extern gradwire_world* world;
extern gradwire_parameters* params;
extern gradwire_strategy* strategy;
extern float *weights, *grads;
extern void *stream, *d_weights, *d_grads;
void backward(void);
void update_weights(void);
"""

output = Path(sys.argv[1])
language, opening = ("c", "void block_{}(void)") if output.suffix == ".c" else ("cpp", "inline void block_{}()")
blocks = []
for page in sys.argv[2:]:
    text = Path(page).read_text(encoding="utf-8")
    for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        line = text.count("\n", 0, found.start(1)) + 1
        code = f'#line {line} "{page}"\n{found[1]}'
        blocks.append(code if re.search("At (namespace|file) scope", code) else f"{opening.format(len(blocks))} {{\n{code}}}\n")
if not blocks:
    sys.exit(f"the pages have no blocks of {language}")
preamble = IN_C if language == "c" else (WITH_TORCH if "torch" in output.name else "") + PREAMBLE
output.write_text(preamble + "".join(blocks), encoding="utf-8")
