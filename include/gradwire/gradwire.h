/* The door for C99 and C++17. One C++20 or CUDA file of the program holds the implementation:
 *
 *     #define GRADWIRE_IMPLEMENTATION
 *     #define GRADWIRE_WITH_TCP
 *     #include <gradwire/gradwire.h>
 *
 * The optional parts are GRADWIRE_WITH_TCP, _MPI, _IO, _MUON, _DOUBLE, _CUDA and _NCCL.
 *
 * Each call has the contract of the C++ call of the same name. A pointer to options may be null, and a field
 * that is zero has its default. A string of options names the fields of the C++ struct, as in
 * "period=30, clip_norm=1". Strings and structs are copied, and the memory of tensors is borrowed. */

/* With `#pragma once`, an earlier include would hide the implementation. */
#ifndef GRADWIRE_GRADWIRE_H
#define GRADWIRE_GRADWIRE_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "gradwire/core/version.hpp"

#ifdef __cplusplus
/* C may pass any int as an enum, which C++ allows only if the enum's type is fixed. */
#define GRADWIRE_ENUM enum : int
extern "C" {
#else
#define GRADWIRE_ENUM enum
#endif

/* Errors */

/* clang-format off */
typedef GRADWIRE_ENUM {
  GRADWIRE_OK,
  GRADWIRE_INVALID_ARGUMENT, /* Nothing was sent or changed, so the call can be repeated. */
  GRADWIRE_MISMATCH,         /* Ranks made different calls, or hold different tensors or settings. */
  GRADWIRE_TIMEOUT,          /* A rank did not answer before the deadline. */
  GRADWIRE_PEER_FAILURE,     /* Another rank failed or ended. */
  GRADWIRE_DAMAGED_FILE,     /* A file is cut short or altered. Nothing has changed. */
  GRADWIRE_MISSING_PART,     /* The implementation was compiled without a part that the call needs. */
  GRADWIRE_OUT_OF_MEMORY,    /* On the host. */
  GRADWIRE_FAILURE           /* The system, MPI, CUDA or NCCL refused something. */
} gradwire_status;

typedef GRADWIRE_ENUM {
  GRADWIRE_DEFAULT_TYPE,
  GRADWIRE_U8, GRADWIRE_U16, GRADWIRE_U32, GRADWIRE_U64,
  GRADWIRE_I8, GRADWIRE_I16, GRADWIRE_I32, GRADWIRE_I64,
  GRADWIRE_F16, GRADWIRE_BF16, GRADWIRE_F32, GRADWIRE_F64
} gradwire_type;

typedef GRADWIRE_ENUM { GRADWIRE_SUM, GRADWIRE_MEAN, GRADWIRE_MIN, GRADWIRE_MAX } gradwire_op;

typedef GRADWIRE_ENUM {
  GRADWIRE_LR, GRADWIRE_MOMENTUM, GRADWIRE_WEIGHT_DECAY, GRADWIRE_OUTER_LR, GRADWIRE_OUTER_MOMENTUM
} gradwire_setting;

/* How the ranks' copies of some state relate, and so what becomes of it on another number of ranks. */
typedef GRADWIRE_ENUM { GRADWIRE_OWN, GRADWIRE_SAME, GRADWIRE_AVERAGED, GRADWIRE_SUMMED } gradwire_spread;
/* clang-format on */

/* The last argument of each call that can fail. It starts as zeros, and keeps the first failure: while `code`
 * is set, calls do nothing and return that code, or null. So a row of calls needs one check, at its end. To
 * go on after an error, set `code` to GRADWIRE_OK. Each thread needs its own. With a null pointer, only the
 * return value tells of a failure. */
typedef struct gradwire_error {
  gradwire_status code;
  char message[2048];
} gradwire_error;

/* Worlds */

typedef struct gradwire_world gradwire_world;

enum { GRADWIRE_ANY_RANK = -1, GRADWIRE_MAX_EXTENTS = 8 };

typedef struct gradwire_backend_options {
  double timeout; /* In seconds. The default is GRADWIRE_TIMEOUT_S, or else ten minutes. */
  /* Takes warnings, which without it go to stderr. It may be called from several threads at once. */
  void (*log)(const char* message, void* log_data);
  void* log_data;
} gradwire_backend_options;

typedef struct gradwire_tcp_options {
  const char* address; /* Of rank 0, as "host:port". The default is MASTER_ADDR and MASTER_PORT. */
  int ranks;           /* With 0, this and `rank` come from the launcher. */
  int rank;            /* With GRADWIRE_ANY_RANK, processes are numbered as they come. */
  const char* secret;  /* The default is GRADWIRE_SECRET. */
  bool unencrypted;    /* Only for a network on which nobody can read or forge packets. */
  gradwire_backend_options backend;
} gradwire_tcp_options;

typedef struct gradwire_swarm_options {
  const char* listen; /* As "host:port". The default is any free port on every interface. */
  const char* join;   /* Addresses of members, with commas between them. With none, it founds a run. */
  int min_ranks;
  const char* secret;
  bool unencrypted;
  double silence; /* The seconds after which a silent member is taken for dead. The default is 5. */
  gradwire_backend_options backend;
} gradwire_swarm_options;

/* Calls `body` on `ranks` threads, closes their worlds, and reports the error that a rank has left first. */
typedef void (*gradwire_rank_body)(gradwire_world* world, void* data, gradwire_error* error);
gradwire_status gradwire_run_threads(int ranks, gradwire_rank_body body, void* data,
                                     const gradwire_backend_options* options, gradwire_error* error);

gradwire_world* gradwire_tcp(const gradwire_tcp_options* options, gradwire_error* error);
gradwire_world* gradwire_swarm(const gradwire_swarm_options* options, gradwire_error* error);
/* `comm` is the address of an MPI_Comm. With null, it takes all processes, and starts MPI if nobody has. */
gradwire_world* gradwire_mpi(const void* comm, const gradwire_backend_options* options,
                             gradwire_error* error);
/* `comm` is an ncclComm_t, which stays the caller's. Every `stream` is a cudaStream_t of the current GPU. */
gradwire_world* gradwire_nccl_from_comm(void* comm, void* stream, const gradwire_backend_options* options,
                                        gradwire_error* error);

/* These four make a world of the ranks of another. The collectives of the last two take a GPU's memory. */
gradwire_world* gradwire_split(gradwire_world* world, int color, int key, gradwire_error* error);
gradwire_world* gradwire_ring(gradwire_world* world, gradwire_error* error);
gradwire_world* gradwire_nccl(gradwire_world* world, void* stream, gradwire_error* error);
gradwire_world* gradwire_staged(gradwire_world* world, void* stream, gradwire_error* error);

/* Waits for saves in the background, and frees the world and all that was made from it. It does so after an
 * error too, and then tells the other ranks that this one has failed. Like `free`, it takes null. */
gradwire_status gradwire_close(gradwire_world* world, gradwire_error* error);

/* For a null handle, these and the other calls without an `error` return -1 or false. */
int gradwire_rank(const gradwire_world* world);
int gradwire_size(const gradwire_world* world);
int gradwire_local_rank(const gradwire_world* world);
int gradwire_local_size(const gradwire_world* world);
/* Whether this process has joined a swarm's run that was under way, and has not made its first step yet. */
bool gradwire_is_newcomer(const gradwire_world* world);

/* Collectives */

gradwire_status gradwire_barrier(gradwire_world* world, gradwire_error* error);
gradwire_status gradwire_all_reduce(gradwire_world* world, void* data, size_t count, gradwire_type type,
                                    gradwire_op op, gradwire_error* error);
gradwire_status gradwire_broadcast(gradwire_world* world, void* data, size_t count, gradwire_type type,
                                   int root, gradwire_error* error);
/* In the next three, `count` is the length of one rank's part. */
gradwire_status gradwire_all_gather(gradwire_world* world, const void* in, void* out, size_t count,
                                    gradwire_type type, gradwire_error* error);
gradwire_status gradwire_reduce_scatter(gradwire_world* world, const void* in, void* out, size_t count,
                                        gradwire_type type, gradwire_op op, gradwire_error* error);
gradwire_status gradwire_all_to_all(gradwire_world* world, const void* in, void* out, size_t count,
                                    gradwire_type type, gradwire_error* error);
gradwire_status gradwire_send(gradwire_world* world, const void* data, size_t count, gradwire_type type,
                              int to, gradwire_error* error);
gradwire_status gradwire_recv(gradwire_world* world, void* data, size_t count, gradwire_type type, int from,
                              gradwire_error* error);
gradwire_status gradwire_recv_any(gradwire_world* world, void* data, size_t count, gradwire_type type,
                                  int* from, gradwire_error* error);
/* Waits for this rank's calls on a GPU's memory, which return once they are queued. */
gradwire_status gradwire_wait(gradwire_world* world, gradwire_error* error);

/* Tensors */

typedef struct gradwire_parameters gradwire_parameters;

typedef struct gradwire_tensor {
  const char* name;
  void* weights;
  void* gradient;                      /* Null counts as zeros, until gradwire_rebind supplies one. */
  int64_t shape[GRADWIRE_MAX_EXTENTS]; /* Outermost first. The extents that are not used stay 0. */
  gradwire_type type;                  /* The default is that of the parameters. */
  gradwire_type gradient_type;         /* The default is that of the weights. */
  const char* options;                 /* Of TensorOptions, as in "decay=false, role=embedding". */
} gradwire_tensor;

/* `type` is that of sums and updates: GRADWIRE_F32, which also takes 16-bit tensors, or GRADWIRE_F64. */
gradwire_parameters* gradwire_host_parameters(gradwire_world* world, gradwire_type type,
                                              gradwire_error* error);
gradwire_parameters* gradwire_gpu_parameters(gradwire_world* world, gradwire_type type, void* stream,
                                             gradwire_error* error);

/* The first tensor that is added has slot 0, the next slot 1, and so on. Buffers have no slot. */
gradwire_status gradwire_add(gradwire_parameters* parameters, const gradwire_tensor* tensor,
                             gradwire_error* error);
gradwire_status gradwire_add_buffer(gradwire_parameters* parameters, const gradwire_tensor* tensor,
                                    gradwire_error* error);
gradwire_status gradwire_add_alias(gradwire_parameters* parameters, size_t slot, const char* name,
                                   gradwire_error* error);
/* The new memory has the types that the tensor was added with. */
gradwire_status gradwire_rebind(gradwire_parameters* parameters, size_t slot, void* weights, void* gradient,
                                gradwire_error* error);
gradwire_status gradwire_weights_hash(const gradwire_parameters* parameters, uint64_t* hash,
                                      gradwire_error* error);

/* Strategies */

typedef struct gradwire_strategy gradwire_strategy;

/* `codec` is a spec such as "none" or "topk:0.01+fp16", and `optimizer` one such as
 * "adamw:lr=3e-4,beta2=0.95". `options` has those of the strategy and those of SyncOptions. */
gradwire_strategy* gradwire_gradient_sync(gradwire_world* world, gradwire_parameters* parameters,
                                          const char* codec, const char* options, gradwire_error* error);
gradwire_strategy* gradwire_data_parallel(gradwire_world* world, gradwire_parameters* parameters,
                                          const char* codec, const char* optimizer, const char* options,
                                          gradwire_error* error);
/* With a null `outer` optimizer, weights are just averaged. */
gradwire_strategy* gradwire_local_sgd(gradwire_world* world, gradwire_parameters* parameters,
                                      const char* codec, const char* optimizer, const char* outer,
                                      const char* options, gradwire_error* error);
gradwire_strategy* gradwire_diloco(gradwire_world* world, gradwire_parameters* parameters,
                                   const char* optimizer, const char* options, gradwire_error* error);
gradwire_strategy* gradwire_parameter_server(gradwire_world* world, gradwire_parameters* parameters,
                                             const char* codec, const char* optimizer, const char* options,
                                             gradwire_error* error);
gradwire_strategy* gradwire_elastic_averaging(gradwire_world* world, gradwire_parameters* parameters,
                                              const char* codec, const char* optimizer, const char* options,
                                              gradwire_error* error);
gradwire_strategy* gradwire_simulator(gradwire_world* world, gradwire_parameters* parameters,
                                      const char* codec, const char* optimizer, const char* options,
                                      gradwire_error* error);
/* Frees a strategy and its checkpoints before the end of their world, as gradwire_close would. */
gradwire_status gradwire_close_strategy(gradwire_strategy* strategy, gradwire_error* error);

typedef struct gradwire_step_options {
  double loss_scale; /* The factor by which this rank's gradients are too large. The default is 1. */
  bool skip;         /* Skips this step on all ranks. */
  bool stop;         /* Tells all ranks that this one wants to end the run. See gradwire_stopping. */
} gradwire_step_options;

typedef struct gradwire_step_result {
  bool applied;        /* False after a skip, with no samples, or if a gradient was not finite. */
  bool has_drift;      /* Whether the step has met the other workers' weights, as when an average arrives. */
  double grad_norm;    /* Of the mean gradient, unscaled and before clipping. */
  int64_t samples;     /* Over all ranks. */
  uint64_t bytes_sent; /* By this rank. */
} gradwire_step_result;

/* After backward, when the gradients are the mean over this rank's `samples`. A gradient sync takes the
 * first, which leaves the mean over all ranks in the gradients. All others take the second, which updates the
 * weights. `result` may be null. Unless the call succeeds, it is all zeros. */
gradwire_status gradwire_average(gradwire_strategy* sync, int64_t samples,
                                 const gradwire_step_options* options, gradwire_step_result* result,
                                 gradwire_error* error);
gradwire_status gradwire_step(gradwire_strategy* strategy, int64_t samples,
                              const gradwire_step_options* options, gradwire_step_result* result,
                              gradwire_error* error);

/* Overlap: begin before backward, call ready from any thread as each gradient becomes final, and end with
 * gradwire_average or gradwire_step for the same samples. */
gradwire_status gradwire_begin(gradwire_strategy* strategy, int64_t samples,
                               const gradwire_step_options* options, gradwire_error* error);
gradwire_status gradwire_set_samples(gradwire_strategy* strategy, int64_t samples, gradwire_error* error);
gradwire_status gradwire_ready(gradwire_strategy* strategy, size_t slot, gradwire_error* error);

/* Where ranks step alone, flush averages what they have not shared yet, as at the end of a run. Between
 * settle and unsettle the tensors hold the ranks' common weights. Under other strategies the three do
 * nothing. */
gradwire_status gradwire_flush(gradwire_strategy* strategy, gradwire_step_result* result,
                               gradwire_error* error);
gradwire_status gradwire_settle(gradwire_strategy* strategy, gradwire_error* error);
gradwire_status gradwire_unsettle(gradwire_strategy* strategy, gradwire_error* error);

gradwire_status gradwire_broadcast_weights(gradwire_strategy* strategy, gradwire_error* error);
gradwire_status gradwire_average_buffers(gradwire_strategy* strategy, bool contribute, gradwire_error* error);

/* The optimizer's settings may change between steps. For Adam and its kin, the momentum is beta1. */
gradwire_status gradwire_set(gradwire_strategy* strategy, gradwire_setting setting, double value,
                             gradwire_error* error);
gradwire_status gradwire_get(gradwire_strategy* strategy, gradwire_setting setting, double* value,
                             gradwire_error* error);

int64_t gradwire_steps(const gradwire_strategy* strategy);
int64_t gradwire_bytes_sent(const gradwire_strategy* strategy);
bool gradwire_stopping(const gradwire_strategy* strategy);

bool gradwire_is_server(const gradwire_strategy* strategy);
gradwire_status gradwire_serve(gradwire_strategy* strategy, gradwire_error* error);
/* The world without the servers. It ends with the strategy. */
gradwire_world* gradwire_workers(gradwire_strategy* strategy);

/* Checkpoints */

typedef struct gradwire_checkpoints gradwire_checkpoints;

/* Adds memory of the program's, on the host or the model's GPU, to what is saved and loaded. */
gradwire_status gradwire_add_state(gradwire_strategy* strategy, const char* name, void* values, size_t count,
                                   gradwire_type type, gradwire_spread spread, gradwire_error* error);
/* Has a swarm send that state to newcomers too. Every process calls it once, before its first step. */
gradwire_status gradwire_carry_state(gradwire_strategy* strategy, gradwire_error* error);

gradwire_status gradwire_save(gradwire_strategy* strategy, const char* path, gradwire_error* error);
gradwire_status gradwire_load(gradwire_strategy* strategy, const char* path, gradwire_error* error);

/* A run's numbered checkpoints. The options are `keep` and `copy_in_memory`. */
gradwire_checkpoints* gradwire_checkpoints_in(gradwire_strategy* strategy, const char* folder,
                                              const char* options, gradwire_error* error);
/* Loads the newest that is whole, if there is any. `found` may be null. */
gradwire_status gradwire_resume(gradwire_checkpoints* checkpoints, bool* found, gradwire_error* error);
/* Saves in the background, under the number `step`, and then removes the oldest. */
gradwire_status gradwire_start_save(gradwire_checkpoints* checkpoints, int64_t step, gradwire_error* error);
gradwire_status gradwire_wait_for_save(gradwire_checkpoints* checkpoints, gradwire_error* error);

/* Weights alone, as safetensors, on one rank. The options are those of SaveOptions and LoadOptions, and a
 * list repeats its name, as in "ignore=*.mask, ignore=head.*". */
gradwire_status gradwire_save_weights(const gradwire_parameters* parameters, const char* path,
                                      const char* options, gradwire_error* error);
gradwire_status gradwire_load_weights(gradwire_parameters* parameters, const char* path, const char* options,
                                      gradwire_error* error);

#ifdef __cplusplus
}
#endif
#undef GRADWIRE_ENUM
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif

#ifdef GRADWIRE_IMPLEMENTATION
#undef GRADWIRE_IMPLEMENTATION /* The headers below include this one again. */
#if !defined(__cplusplus) || __cplusplus < 202002L
#error "gradwire: the file that defines GRADWIRE_IMPLEMENTATION must be compiled as C++20."
#endif
#include "gradwire/c/checkpoints.hpp"
#include "gradwire/c/collectives.hpp"
#include "gradwire/c/parameters.hpp"
#include "gradwire/c/steps.hpp"
#include "gradwire/c/strategies.hpp"
#include "gradwire/c/worlds.hpp"
#endif
