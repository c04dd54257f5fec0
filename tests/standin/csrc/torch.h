// All outside headers. The parts are compiled as one unit, since these take most of the time.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <bit>
#include <condition_variable>
#include <map>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
