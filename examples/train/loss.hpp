#pragma once

// What is computed from a network's scores. It runs on the host, so it is the same for every engine.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

namespace train {

/// Returns the mean cross-entropy of rows of scores and of target probabilities. It turns the scores into the
/// gradients of `scale` times that.
inline double cross_entropy(std::span<float> scores, std::span<const float> targets, std::size_t classes,
                            float scale = 1) {
  const std::size_t samples = scores.size() / classes;
  double loss = 0;
  for (std::size_t sample = 0; sample < samples; ++sample) {
    const std::span<float> row = scores.subspan(sample * classes, classes);
    const std::span<const float> target = targets.subspan(sample * classes, classes);
    const float top = std::ranges::max(row),
                own = std::inner_product(row.begin(), row.end(), target.begin(), 0.0f);
    float sum = 0;
    // Smaller probabilities add nothing, and their products would be slow subnormals.
    for (float& x : row) sum += x = std::exp(std::max(x - top, -40.0f));
    loss += double{std::log(sum) + top - own} / static_cast<double>(samples);
    for (std::size_t i = 0; i < classes; ++i)
      row[i] = (row[i] - sum * target[i]) / (sum * static_cast<float>(samples)) * scale;
  }
  return loss;
}

/// Of the softmax of some scores.
inline double probability_of(std::size_t label, std::span<const float> scores) {
  double sum = 0;
  for (const float score : scores) sum += std::exp(double{score - scores[label]});
  return 1 / sum;
}

struct Guess {
  std::size_t label;
  double probability;
};

/// The likeliest first.
inline std::vector<Guess> top_classes(std::span<const float> scores, std::size_t count) {
  std::vector<Guess> guesses;
  for (std::size_t label = 0; label < scores.size(); ++label)
    guesses.push_back({label, probability_of(label, scores)});
  std::ranges::stable_sort(guesses, std::greater(), &Guess::probability);
  guesses.resize(std::min(count, guesses.size()));
  return guesses;
}

}  // namespace train
