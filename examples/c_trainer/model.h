/* A linear model that learns to imitate another, from random inputs. It knows nothing of gradwire. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

enum { cols = 32, rows = 8, batch = 16 };

/* NOLINTBEGIN(modernize-avoid-c-arrays): this is C */
struct Model {
  float weight[rows][cols];
  float bias[rows];
};
/* NOLINTEND(modernize-avoid-c-arrays) */

/* Writes the mean gradient of one batch. Each `shard` of the data has a different batch for every step. */
void backward(const struct Model* model, struct Model* gradient, long step, int shard);
void descend(struct Model* model, const struct Model* gradient, float rate);

/* Prints the mean squared error of the weights, and a hash of their bits. */
void print_model(const struct Model* model);

#ifdef __cplusplus
}
#endif
