// Where a kernel that splits the sums of backward-weights leaves them.
#pragma once
#include "element.cuh"

// With one split there are no partial sums, and w is written at once.
struct Gradient {
  Element* weights;
  float* partials;  // (split, element of w), or null
  i64 elements;
};

DEVICE void store_gradient(const Gradient& gradient, i64 split, i64 element, float sum) {
  if (gradient.partials) gradient.partials[split * gradient.elements + element] = sum;
  else gradient.weights[element] = narrow<Element>(sum);
}
