// Device memory, which is CPU storage that is counted, and pinned host memory.

struct Memory {
  int64_t total = 0;  // 0 stands for the environment's
  int64_t allocated = 0, peak = 0, reserved = 0, peak_reserved = 0, ooms = 0;
  int64_t outside = 0;  // what NCCL holds
  double fraction = 1;

  int64_t capacity() const { return total ? total : std::atoll(std::getenv("STANDIN_MEMORY")); }
  int64_t available() const { return capacity() - reserved - outside; }
} memories[kMaxDevices];

struct Block {
  c10::Storage host;
  int index;
  int64_t bytes;

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Lock lock(mutex);
    memories[block->index].allocated -= block->bytes;
  }
};

// Count `host` as memory of `device`.
c10::DataPtr adopt(c10::Storage host, c10::Device device) {
  int64_t bytes = (host.nbytes() + 511) / 512 * 512;
  Lock lock(mutex);
  Memory& memory = memories[device.index()];
  int64_t needed = memory.allocated + bytes;
  auto limit = std::min<int64_t>(memory.capacity() - memory.outside,
                                 memory.capacity() * memory.fraction);
  if (needed > memory.reserved && needed > limit) {
    memory.reserved = memory.allocated;  // torch frees its cache before it gives up
    memory.ooms++;
    auto size = c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size(bytes),
                     ". GPU ", int(device.index()), " has a total capacity of ",
                     size(memory.capacity()), " of which ", size(memory.available()), " is free.");
  }
  memory.allocated = needed;
  memory.peak = std::max(memory.peak, needed);
  memory.reserved = std::max(memory.reserved, needed);
  memory.peak_reserved = std::max(memory.peak_reserved, memory.reserved);
  return {host.mutable_data(), new Block{host, device.index(), bytes}, Block::release, device};
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto device = open_device(-1);
    // What cannot fit is refused by its size alone, so the host need not have room for it either.
    bool fits = int64_t(bytes) <= memories[device.index()].capacity();
    auto* cpu = c10::GetDefaultCPUAllocator();
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, cpu->allocate(fits ? bytes : 0), cpu,
                      /*resizable=*/true);
    auto data = adopt(host, device);
    if (bytes) std::memset(data.get(), 0xff, std::min<size_t>(bytes, 1 << 20));  // NaN
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void emptyCache(c10::MempoolId_t) override {
    for (int index = 0; index < kMaxDevices; index++) {
      if (memories[index].reserved == memories[index].allocated) continue;
      synchronize_device(index);  // as `cudaFree` does
      Lock lock(mutex);
      memories[index].reserved = memories[index].allocated;
    }
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Lock lock(mutex);
    Memory& memory = memories[index];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = memory.allocated;
    stats.allocated_bytes[0].peak = memory.peak;
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    stats.reserved_bytes[0].current = memory.reserved;
    stats.reserved_bytes[0].peak = memory.peak_reserved;
    stats.num_ooms = memory.ooms;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override { memories[index].ooms = 0; }
  void resetPeakStats(c10::DeviceIndex index) override {
    Lock lock(mutex);
    memories[index].peak = memories[index].allocated;
    memories[index].peak_reserved = memories[index].reserved;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Memory& memory = memories[open_device(index).index()];
    Lock lock(mutex);
    return {std::max<int64_t>(memory.available(), 0), memory.capacity()};
  }
}& allocator = *new Allocator;

struct Range {
  size_t bytes;
  bool registered;
};
auto& pinned = *new std::map<uintptr_t, Range>;
auto& pinned_cache = *new std::multimap<size_t, void*>;

bool overlaps_pinned(uintptr_t start, size_t bytes) {
  auto next = pinned.lower_bound(start + bytes);
  return next != pinned.begin() && (--next)->first + next->second.bytes > start;
}

bool is_pinned(const void* data) {
  Lock lock(mutex);
  return overlaps_pinned(uintptr_t(data), 1);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, c10::kCPU};
    open_device(-1);
    bytes = std::bit_ceil(bytes);
    Lock lock(mutex);
    auto cached = pinned_cache.extract(bytes);
    void* data = cached ? cached.mapped() : c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    pinned[uintptr_t(data)] = {bytes, false};
    return {data, data, keep, c10::kCPU};
  }
  static void keep(void* data) {
    Lock lock(mutex);
    pinned_cache.emplace(pinned.at(uintptr_t(data)).bytes, data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
}& pinned_allocator = *new PinnedAllocator;

// These two return a `cudaError_t`.
int host_register(uintptr_t start, size_t bytes, unsigned /*flags*/) {
  open_device(-1);
  Lock lock(mutex);
  if (!start || !bytes) return 1;                 // cudaErrorInvalidValue
  if (overlaps_pinned(start, bytes)) return 712;  // cudaErrorHostMemoryAlreadyRegistered
  pinned[start] = {bytes, true};
  return 0;
}

int host_unregister(uintptr_t start) {
  synchronize_device(-1);
  Lock lock(mutex);
  auto found = pinned.find(start);
  if (found == pinned.end() || !found->second.registered) return 713;  // ...NotRegistered
  pinned.erase(found);
  return 0;
}
