// A c10d backend and its work that call Python, since torch lets Python subclass neither in full.

using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct Work final : c10d::Work {
  py::object self;
  Tensors outputs;
  c10::intrusive_ptr<c10::ivalue::Future> future;

  explicit Work(py::object work) : self(work), outputs(work.attr("outputs").cast<Tensors>()) {
    // As in torch, the future is complete at once, and makes its users' streams wait.
    auto stream = work.attr("stream").cast<c10::Stream>();
    c10::StreamGuard guard(stream);
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                      std::vector{stream.device()});
    future->markCompleted(outputs);
  }
  ~Work() override {
    PyObject* object = self.release().ptr();
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(object);
  }
  bool isCompleted() override {
    py::gil_scoped_acquire gil;
    return self.attr("is_completed")().cast<bool>();
  }
  bool wait(std::chrono::milliseconds timeout) override {
    py::gil_scoped_acquire gil;
    self.attr("wait")(timeout.count() / 1e3);
    return true;
  }
  void synchronize() override {
    py::gil_scoped_acquire gil;
    self.attr("synchronize")();
  }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

struct Backend final : c10d::Backend {
  using c10d::Backend::Backend;

  void call(const char* method, const auto&... arguments) {
    py::gil_scoped_acquire gil;
    py::cast(this).attr(method)(arguments...);
  }
  WorkPtr start(const char* method, const auto&... arguments) {
    py::gil_scoped_acquire gil;
    return c10::make_intrusive<Work>(py::cast(this).attr(method)(arguments...));
  }

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsSplitting() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
  void eagerConnectSingleDevice(at::Device device) override { call("_communicator", device); }
  void abort() override { call("_abort"); }
  void shutdown() override { call("_shutdown"); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start("_reduce_all", tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return start("_reduce_all", tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start("_reduce", tensors[0], options);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start("_broadcast", tensors[0], options);
  }
  WorkPtr allgather(std::vector<Tensors>& to, Tensors& from,
                    const c10d::AllgatherOptions& options) override {
    return start("_gather_list", to[0], from[0], options);
  }
  WorkPtr _allgather_base(Tensor& to, Tensor& from, const c10d::AllgatherOptions& options) override {
    return start("_gather_all", Tensors{to}, Tensors{from}, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& to, Tensors& from,
                                          const c10d::AllgatherOptions& options) override {
    return start("_gather_all", to, from, options);
  }
  WorkPtr _reduce_scatter_base(Tensor& to, Tensor& from,
                               const c10d::ReduceScatterOptions& options) override {
    return start("_reduce_scatter", Tensors{to}, Tensors{from}, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from,
                                          const c10d::ReduceScatterOptions& options) override {
    return start("_reduce_scatter", to, from, options);
  }
  WorkPtr gather(std::vector<Tensors>& to, Tensors& from,
                 const c10d::GatherOptions& options) override {
    return start("_gather", to.empty() ? Tensors{} : to[0], from[0], options);
  }
  WorkPtr scatter(Tensors& to, std::vector<Tensors>& from,
                  const c10d::ScatterOptions& options) override {
    return start("_scatter", to[0], from.empty() ? Tensors{} : from[0], options);
  }
  WorkPtr alltoall_base(Tensor& to, Tensor& from, std::vector<int64_t>& to_sizes,
                        std::vector<int64_t>& from_sizes,
                        const c10d::AllToAllOptions& options) override {
    return start("_all_to_all", to, from, to_sizes, from_sizes, options);
  }
  WorkPtr send(Tensors& tensors, int peer, int) override { return start("_send", tensors[0], peer); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return start("_recv", tensors[0], peer); }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return start("_barrier", options);
  }
};
