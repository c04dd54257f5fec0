// Operators. Each runs torch's CPU kernel on CPU tensors that share the device tensors' memory.

using at::Tensor;
using c10::DispatchKey;
using torch::jit::Stack;
const c10::DispatchKeySet kKeys(DispatchKey::PrivateUse1), kCpuKeys(DispatchKey::CPU);

// Its state is a seed and an offset, like that of CUDA's generator.
struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index) : GeneratorImpl({kType, index}, kKeys) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state[0];
  }
  void set_state(const c10::TensorImpl& saved) override {
    at::detail::check_rng_state(saved);
    TORCH_CHECK(saved.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, saved.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto saved = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(saved.data_ptr(), state, sizeof state);
    return saved.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
  at::Generator for_one_kernel() {
    Lock lock(mutex_);
    uint64_t mixed = c10::twang_mix64(c10::twang_mix64(state[0]) + (state[1] += 4));
    return at::detail::createCPUGenerator(mixed);
  }
};

const at::Generator& default_generator(int index) {
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < kMaxDevices; i++) all->push_back(at::make_generator<Generator>(i));
    return all;
  }();
  return generators.at(index < 0 ? current_device : index);
}

Tensor view_of(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// Return a CPU tensor with the same memory.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return view_of(tensor.storage(), kCpuKeys, tensor);
  auto* block = tensor.storage().data_ptr().cast_context<Block>(Block::release);
  TORCH_CHECK(block && (!tensor.numel() || block->host.nbytes()),
              "CUDA error: an illegal memory access was encountered");
  return view_of(block->host, kCpuKeys, tensor);
}

// One call of an operator: its tensors on the device, each with its like on the host.
struct Call {
  const c10::OperatorHandle& op;
  std::optional<c10::Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;
  bool has_cpu_tensor = false;

  void place(c10::Device found) {
    TORCH_CHECK(!device || device == found, "Expected all tensors to be on the same device, but "
                "found at least two devices, ", *device, " and ", found, "! (", op.operator_name(),
                ")");
    device = found;
  }

  Tensor lower(const Tensor& tensor, bool may_be_on_cpu) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_cpu()) {
      has_cpu_tensor |= !may_be_on_cpu;
      return tensor;
    }
    place(tensor.device());
    for (auto& [ours, host] : pairs)
      if (ours.is_same(tensor)) return host;
    return pairs.emplace_back(tensor, on_host(tensor)).second;
  }

  Tensor lift(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& [ours, host] : pairs)
      if (host.is_same(result)) return ours;
    for (auto& [ours, host] : pairs)
      if (host.is_alias_of(result)) return view_of(ours.storage(), kKeys, result);
    c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                         adopt(result.storage(), *device), &allocator, /*resizable=*/true);
    return pairs.emplace_back(view_of(storage, kKeys, result), result).first;
  }

  void follow_resizes() {
    for (auto& [ours, host] : pairs) {
      if (ours.storage().data() != host.storage().data()) {
        ours.storage().set_data_ptr_noswap(adopt(host.storage(), *device));
        ours.storage().set_nbytes(host.storage().nbytes());
      }
      if (ours.sizes() != host.sizes() || ours.strides() != host.strides())
        ours.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
    }
  }
};

void map_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
      if (list.get(i).isTensor()) list.set(i, function(list.get(i).toTensor()));
    value = list;
  }
}

void compute(const c10::OperatorHandle& op, Stack* stack) {
  auto& formal = op.schema().arguments();
  c10::IValue* arguments = stack->data() + stack->size() - formal.size();
  c10::IValue* generator = nullptr;
  Call call{op};
  for (size_t i = 0; i < formal.size(); i++) {
    c10::IValue& value = arguments[i];
    bool scalar = value.isTensor() && value.toTensor().defined() && !value.toTensor().dim();
    bool may_be_on_cpu = value.isOptionalTensorList() || (scalar && !formal[i].alias_info());
    map_tensors(value, [&](const Tensor& tensor) { return call.lower(tensor, may_be_on_cpu); });
    if (formal[i].name() == "generator") generator = &value;
    if (value.isDevice()) {
      call.place(open_device(value.toDevice().index()));
      value = c10::Device(c10::kCPU);
    }
  }
  TORCH_CHECK(call.device, "Expected a 'cpu' device type for generator but found 'standin'");
  if (call.has_cpu_tensor) call.place(c10::kCPU);
  auto stream = current_stream(open_device(call.device->index()));
  if (generator) {
    auto given = generator->isNone() ? default_generator(stream.device_index())
                                     : generator->toGenerator();
    TORCH_CHECK(given.device().type() == kType,
                "Expected a 'standin' device type for generator but found 'cpu'");
    *generator = given.get<Generator>()->for_one_kernel();
  }

  static const auto& read_by_host = *new std::set<std::string>{
      "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero", "aten::masked_select",
      "aten::_unique2",            "aten::bincount"};
  if (read_by_host.contains(op.schema().name())) synchronize_stream(stream);
  await(tail(stream), Written);
  op.redispatchBoxed(kCpuKeys, stack);

  call.follow_resizes();
  for (size_t i = stack->size() - op.schema().returns().size(); i < stack->size(); i++)
    map_tensors((*stack)[i], [&](const Tensor& tensor) { return call.lift(tensor); });
}

// For views and the like, whose CPU kernels serve any device and launch nothing.
void describe(const c10::OperatorHandle& op, Stack* stack) {
  auto& self = (*stack)[stack->size() - op.schema().arguments().size()];
  c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(kCpuKeys, stack);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (from._is_zerotensor()) return to.zero_();
  auto run = [target = on_host(to), source = on_host(from)]() mutable {
    c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    at::native::copy_(target, source);
  };
  auto stream = current_stream(open_device((to.is_cpu() ? from : to).device().index()));
  if (!to.is_cpu() && !from.is_cpu()) {
    await(tail(current_stream(from.device())), Written);
  } else if (non_blocking && is_pinned((to.is_cpu() ? to : from).storage().data())) {
    at::infer_size(to.sizes(), from.sizes());  // a mistake must raise here
    enqueue(stream, {.copy = run});
    return to;
  } else if (!non_blocking) {
    synchronize_stream(stream);
  } else if (to.is_cpu()) {
    await(tail(stream));
  }
  await(tail(stream), Written);
  run();
  return to;
}

template <class T>
using Maybe = std::optional<T>;

Tensor empty(c10::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
             Maybe<at::Device> device, Maybe<bool> pin, Maybe<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(open_device(device ? device->index() : -1));
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool>) {
  c10::DeviceGuard guard(open_device(device ? device->index() : -1));
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

// The CPU's kernel would draw from the CPU's generator.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, Maybe<bool> train) {
  double kept = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

template <bool lower>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  auto dtype = lower ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); i++)
    map_tensors((*stack)[i], [&](auto& t) { return at::autocast::cached_cast(dtype, t, kType); });
  op.callBoxed(stack);
}

void register_kernels() {
  using Function = torch::CppFunction;
  auto library = [](const char* space, DispatchKey key) {
    return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  auto* aten = library("aten", DispatchKey::PrivateUse1);
  std::set<std::string> taken;
  auto add = [&](const std::string& name, Function function) {
    if (taken.insert(name).second) aten->impl(name.c_str(), std::move(function));
  };
  add("aten::empty.memory_format", Function(TORCH_FN(empty)));
  add("aten::empty_strided", Function(TORCH_FN(empty_strided)));
  add("aten::copy_", Function(TORCH_FN(copy)));
  add("aten::native_dropout", Function(TORCH_FN(dropout)));
  add("aten::record_stream", Function([](Tensor&, c10::Stream) {}));
  for (std::string name : {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "resize_", "is_set_to", "set_.source_Tensor",
                           "set_.source_Storage", "set_.source_Storage_storage_offset"})
    add("aten::" + name, Function::makeFromBoxedFunction<describe>());
  for (auto name : {"aten::convolution", "aten::convolution_backward"})
    add(name, Function::makeFromBoxedFunction<compute>());
  // A fallback alone would lose to torch's decompositions, which are slower and round otherwise.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames())
    if (name.getNamespace() == "aten" &&
        dispatcher.findOp(name)->hasKernelForDispatchKey(DispatchKey::CPU))
      add(c10::toString(name), Function::makeFromBoxedFunction<compute>());
  library("_", DispatchKey::PrivateUse1)->fallback(Function::makeFromBoxedFunction<compute>());

  // Autocast follows CUDA's lists.
  library("_", DispatchKey::AutocastPrivateUse1)->fallback(Function::makeFallthrough());
  auto* casts = library("aten", DispatchKey::AutocastPrivateUse1);
#define NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
  for (const char* name : {AT_FORALL_LOWER_PRECISION_FP(NAME)})
    casts->impl(name, Function::makeFromBoxedFunction<autocast<true>>());
  for (const char* name : {AT_FORALL_FP32(NAME) AT_FORALL_FP32_SET_OPT_DTYPE(NAME)})
    casts->impl(name, Function::makeFromBoxedFunction<autocast<false>>());
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return opened[index]; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto data = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) {
      await(tail(current_stream(storage.device())), Written);
      std::memcpy(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};
