// The host's version of the header of this name.
#pragma once
#include "types.cuh"

template <class T>
DEVICE void store_whole(T* to, const T& value) { *to = value; }
