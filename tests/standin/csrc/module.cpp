// The extension module: registers the device with torch, and gives Python what it needs of it.
#include "torch.h"

namespace standin {
#include "streams.h"
#include "memory.h"
#include "kernels.h"
#include "backend.h"

// A place in a stream, which is taken until `end`.
struct Kernel {
  TaskPtr before, task;

  Kernel(c10::Stream stream, bool writes)
      : before(tail(stream)), task(enqueue(stream, {.running = true, .writes = writes})) {}
  void end() {
    Lock lock(mutex);
    task->running = false;
    task->time = milliseconds();
    progress.notify_all();
  }
};

PYBIND11_MODULE(standin_native, module) {
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] {
    mutex.unlock();
    in_bad_fork = std::ranges::any_of(opened, [](auto& flag) { return flag.load(); });
  });

  py::class_<Kernel>(module, "Kernel")
      .def(py::init<c10::Stream, bool>(), py::arg("stream"), py::arg("writes"))
      .def("await_turn", [](Kernel& kernel) { await(kernel.before); })
      .def("end", &Kernel::end);
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init<int, int>());

  module.def("device_count", device_count);
  module.def("current_device", [] { return int(current_device); });
  module.def("select_device", [](int index) { current_device = index; });
  module.def("open_device", open_device);
  module.def("is_open", [](int index) { return opened[index].load(); });
  module.def("in_bad_fork", [] { return in_bad_fork.load(); });
  module.def("synchronize", synchronize_device);
  module.def("sync_debug_mode", [] { return sync_debug_mode.load(); });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("on_host", on_host);

  module.def("capacity", [](int index) { return memories[index].capacity(); });
  module.def("set_capacity", [](int index, int64_t bytes) { memories[index].total = bytes; });
  module.def("set_fraction", [](int index, double share) { memories[index].fraction = share; });
  module.def("claim", [](int index, int64_t bytes) {  // `cudaMalloc`, or `cudaFree` if negative
    Lock lock(mutex);
    if (bytes > 0 && bytes > memories[index].available()) return false;
    memories[index].outside += bytes;
    return true;
  });
  module.def("host_register", host_register);
  module.def("host_unregister", host_unregister);
  module.def("pinned_bytes", [] {
    Lock lock(mutex);
    size_t sum = 0;
    for (auto& [start, range] : pinned) sum += range.bytes;
    return sum;
  });
}
}  // namespace standin
