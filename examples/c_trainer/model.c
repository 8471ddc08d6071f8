#include "model.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static float true_weight(int row, int col) { return (float)((3 * row + col) % 5 - 2) / 2; }
static float true_bias(int row) { return (float)row / rows; }

/* Between -1 and 1, from SplitMix64. */
static float draw(uint64_t* state) {
  uint64_t bits = *state += 0x9e3779b97f4a7c15u;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
  return (float)(bits >> 40) / (1 << 23) - 1;
}

void backward(const struct Model* model, struct Model* gradient, long step, int shard) {
  uint64_t random = (uint64_t)shard << 40 | (uint64_t)step;
  memset(gradient, 0, sizeof *gradient);
  for (int sample = 0; sample < batch; ++sample) {
    float x[cols];
    for (int col = 0; col < cols; ++col) x[col] = draw(&random);
    for (int row = 0; row < rows; ++row) {
      float error = model->bias[row] - true_bias(row);
      for (int col = 0; col < cols; ++col)
        error += (model->weight[row][col] - true_weight(row, col)) * x[col];
      for (int col = 0; col < cols; ++col) gradient->weight[row][col] += error * x[col] / batch;
      gradient->bias[row] += error / batch;
    }
  }
}

void descend(struct Model* model, const struct Model* gradient, float rate) {
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) model->weight[row][col] -= rate * gradient->weight[row][col];
    model->bias[row] -= rate * gradient->bias[row];
  }
}

static double square(double x) { return x * x; }

void print_model(const struct Model* model) {
  double squares = 0;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) squares += square(model->weight[row][col] - true_weight(row, col));
    squares += square(model->bias[row] - true_bias(row));
  }
  uint64_t hash = 0xcbf29ce484222325u; /* FNV-1a */
  for (size_t i = 0; i < sizeof *model; ++i)
    hash = (hash ^ ((const unsigned char*)model)[i]) * 0x100000001b3u;
  printf("bits %016" PRIx64 ", error = %.6f\n", hash, squares / (rows * (cols + 1)));
}
