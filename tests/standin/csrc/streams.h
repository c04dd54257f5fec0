// Devices, streams and events. A stream is the last task of a graph, which runs only on demand.

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 16;
using Lock = std::unique_lock<std::mutex>;

std::mutex& mutex = *new std::mutex;  // of all state; never freed, as threads outlive `exit`
std::condition_variable& progress = *new std::condition_variable;
std::atomic<bool> opened[kMaxDevices], in_bad_fork;
std::atomic<int> sync_debug_mode;
thread_local c10::DeviceIndex current_device;
thread_local c10::StreamId current_streams[kMaxDevices];

int device_count() {
  const char* count = std::getenv("STANDIN_DEVICES");
  return count ? std::min(std::atoi(count), kMaxDevices) : 0;
}

// Make the process's context on a device. Index -1 is the current device.
c10::Device open_device(int index) {
  TORCH_CHECK(!in_bad_fork, "Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
                            "multiprocessing, you must use the 'spawn' start method");
  if (index < 0) index = current_device;
  if (index >= kMaxDevices || !opened[index]) {
    TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal");
    at::globalContext().lazyInitDevice(kType);
    opened[index] = true;
  }
  return {kType, c10::DeviceIndex(index)};
}

c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  auto index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, id);
}

c10::Stream current_stream(c10::Device device) {
  return make_stream(device, current_streams[device.has_index() ? device.index() : current_device]);
}

double milliseconds() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

// Computation needs only that earlier tasks have `Written`. So it passes a hung kernel, which
// writes nothing. Whatever the host can observe needs them `Done`.
enum State { Queued, Written, Done };

struct Task;
using TaskPtr = std::shared_ptr<Task>;
struct Task {
  std::vector<TaskPtr> after;
  std::function<void()> copy;
  bool running = false;  // a kernel, which Python ends
  bool writes = true;
  State state = Queued;
  double time = milliseconds();  // of its end
};

auto& tails = *new std::unordered_map<c10::Stream, TaskPtr>;
using Spent = std::vector<std::function<void()>>;  // freed unlocked: a tensor may need the GIL

bool advance(const TaskPtr& goal, State wanted, Spent& spent) {
  std::vector<TaskPtr> path{goal};
  while (!path.empty()) {
    TaskPtr task = path.back();
    if (!task || task->state >= wanted) {
      path.pop_back();
      continue;
    }
    auto behind = std::ranges::find_if(task->after, [&](auto& t) { return t->state < wanted; });
    if (behind != task->after.end()) {
      path.push_back(*behind);
      continue;
    }
    if (task->running && (task->writes || wanted == Done)) return false;
    if (task->copy) {
      task->copy();
      spent.push_back(std::exchange(task->copy, nullptr));
    }
    task->state = task->running ? Written : Done;
    for (auto& earlier : task->after) {
      task->state = std::min(task->state, earlier->state);
      task->time = std::max(task->time, earlier->time);
    }
    if (task->state == Done) task->after.clear();
  }
  return true;
}

bool query(const TaskPtr& task, State wanted = Done) {
  Spent spent;
  Lock lock(mutex);
  return advance(task, wanted, spent);
}

void await(const TaskPtr& task, State wanted = Done) {
  if (!task || query(task, wanted)) return;
  PyThreadState* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  {
    Spent spent;
    Lock lock(mutex);
    progress.wait(lock, [&] { return advance(task, wanted, spent); });
  }
  if (thread) PyEval_RestoreThread(thread);
}

TaskPtr tail(c10::Stream stream) {
  Lock lock(mutex);
  auto found = tails.find(stream);
  return found == tails.end() || found->second->state == Done ? nullptr : found->second;
}

TaskPtr enqueue(c10::Stream stream, Task task) {
  Lock lock(mutex);
  TaskPtr& last = tails[stream];
  if (last && last->state != Done) task.after.push_back(last);
  return last = std::make_shared<Task>(std::move(task));
}

void synchronize_stream(c10::Stream stream) {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
  await(tail(stream));
}

void synchronize_device(int index) {
  auto device = open_device(index);
  auto all = std::make_shared<Task>();
  {
    Lock lock(mutex);
    for (auto& [stream, last] : tails)
      if (stream.device() == device) all->after.push_back(last);
  }
  await(all);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  struct Event {
    TaskPtr task;
    double recorded;
  };
  static Event read(void* event) {
    Lock lock(mutex);
    return event ? *static_cast<Event*>(event) : Event{};
  }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override {
    current_device = open_device(device.index()).index();
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override { synchronize_device(index); }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return make_stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last;
    return make_stream(open_device(device.index()), ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<c10::StreamId> taken;
    return make_stream(open_device(device.index()), -1 - taken++ % 32);
  }
  Stream exchangeStream(Stream stream) const override {
    auto previous = std::exchange(current_streams[stream.device_index()], stream.id());
    return make_stream(stream.device(), previous);
  }
  bool queryStream(const Stream& stream) const override { return query(tail(stream)); }
  void synchronizeStream(const Stream& stream) const override { synchronize_stream(stream); }

  void record(void** event, const Stream& stream, c10::DeviceIndex index,
              c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(stream.device_index()));
    open_device(stream.device_index());
    Event now{tail(stream), milliseconds()};
    Lock lock(mutex);
    if (!*event) *event = new Event;
    std::swap(*static_cast<Event*>(*event), now);
  }
  void block(void* event, const Stream& stream) const override {
    if (auto task = read(event).task) enqueue(stream, {.after = {task}});
  }
  bool queryEvent(void* event) const override { return query(read(event).task); }
  void synchronizeEvent(void* event) const override { await(read(event).task); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto time = [](Event event) {
      TORCH_CHECK(query(event.task), "CUDA error: device not ready");
      return std::max(event.recorded, event.task ? event.task->time : 0);
    };
    return time(read(end)) - time(read(start));
  }
};
