// The host's version of the header of this name.
#pragma once
#include "types.cuh"

template <class T>
DEVICE T load_last_time(const T* from) { return *from; }
