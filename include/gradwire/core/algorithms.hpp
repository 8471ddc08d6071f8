// Algorithms over a whole container, for the headers that every program includes.
//
// g++ 12 spends 20 to 100 ms on the constraints of `std::ranges` for each new pair of container and function,
// even in code that the program never calls. These have no constraints.

#pragma once

#include <algorithm>
#include <cstddef>

namespace gradwire::detail {

/// The index of the first element that passes `test`, or the number of elements if none does.
template <class Container, class Test>
std::size_t find_index(const Container& elements, const Test& test) {
  std::size_t index = 0;
  for (const auto& element : elements) {
    if (test(element)) break;
    ++index;
  }
  return index;
}

template <class Container, class Test>
bool any_of(const Container& elements, const Test& test) {
  return find_index(elements, test) < elements.size();
}

template <class Container, class Test>
bool all_of(const Container& elements, const Test& test) {
  return !any_of(elements, [&](const auto& element) { return !test(element); });
}

template <class Container, class Value>
bool contains(const Container& elements, const Value& value) {
  return any_of(elements, [&](const auto& element) { return element == value; });
}

template <class Container, class Test>
std::size_t count_if(const Container& elements, const Test& test) {
  std::size_t count = 0;
  for (const auto& element : elements) count += test(element) ? 1U : 0U;
  return count;
}

template <class Container, class Value>
void fill_with(Container&& elements, const Value& value) {
  std::fill_n(elements.data(), elements.size(), value);
}

/// The index of the first of the least elements, of which there must be one.
template <class Container>
std::size_t index_of_least(const Container& elements) {
  std::size_t least = 0;
  for (std::size_t index = 1; index < elements.size(); ++index) {
    if (elements[index] < elements[least]) least = index;
  }
  return least;
}

/// The index of the first element that is not `before`, by binary search. All that are must come first.
template <class Container, class Test>
std::size_t partition_index(const Container& elements, const Test& before) {
  std::size_t first = 0;
  for (std::size_t count = elements.size(); count > 0;) {
    const std::size_t half = count / 2;
    if (before(elements[first + half])) {
      first += half + 1;
      count -= half + 1;
    } else {
      count = half;
    }
  }
  return first;
}

/// It is not stable. It allocates nothing, and is less code than `std::sort`.
template <class Container, class Less>
void heap_sort(Container& elements, const Less& less) {
  std::make_heap(elements.data(), elements.data() + elements.size(), less);
  std::sort_heap(elements.data(), elements.data() + elements.size(), less);
}

}  // namespace gradwire::detail
