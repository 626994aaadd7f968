// A failed pivot is never clamped, so the factor's diagonal shows it.
#pragma once
#include "ptx/base.cuh"

template <class Real>
DEVICE bool is_sound(Real root) {
  return root > 0 && root * 0 == 0;  // infinity times zero is NaN
}
