/* What a trainer written in C needs of gradwire. parallel.cpp is its only C++ file. */
#pragma once

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */

#ifdef __cplusplus
extern "C" {
#endif

struct Parallel;

enum ParallelStatus {
  parallel_ok,
  parallel_skipped,      /* A gradient was not finite on some rank. Leave out this update. */
  parallel_bad_argument, /* Nothing has happened. */
  parallel_failed        /* A rank is lost or disagrees. End the program with a status other than 0. */
};

/* Joins the processes of mpiexec, and gives all the weights of rank 0. Both arrays stay the caller's.
   `codec` is a spec, such as "none" or "topk:0.01+fp16". Call it once, and parallel_end whatever it returns.
 */
enum ParallelStatus parallel_start(struct Parallel** parallel, float* weights, float* gradient, size_t count,
                                   const char* codec);
int parallel_rank(const struct Parallel* parallel);
int parallel_size(const struct Parallel* parallel);

/* The gradient is the mean over this rank's samples, and becomes that over all ranks'. */
enum ParallelStatus parallel_average(struct Parallel* parallel, int samples);

/* Of the last call that went wrong. */
const char* parallel_error(const struct Parallel* parallel);
void parallel_end(struct Parallel* parallel);

#ifdef __cplusplus
}
#endif
