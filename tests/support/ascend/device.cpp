// A torch device named "npu" whose memory is the host's and whose kernels are the CPU's.
// As on a real one, its tensors mix with no others, and a freed storage cannot be read.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

extern "C" {
bool expandable_segments = false;
}

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kNpu, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

struct alignas(64) Header {  // stands before each block
  bool expandable;
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto* header = static_cast<Header*>(std::aligned_alloc(64, (size / 64 + 2) * 64));
    *header = {expandable_segments};
    std::memset(header + 1, 0xff, size);  // NaN, so that reading before writing shows
    return {header + 1, header, std::free, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} allocator;

void resize_storage(const c10::Storage& storage, size_t size) {
  auto block = allocator.allocate(size);
  std::memcpy(block.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  c10::DeviceType type() const override { return kNpu; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device device) const override { return setDevice(device), kDevice; }
  void setDevice(Device device) const override { TORCH_CHECK(device.index() <= 0, "no ", device); }
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kDevice); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "memory fault: the storage was freed");
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
  if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  return self;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

at::ScalarType supported(std::optional<at::ScalarType> dtype) {
  TORCH_CHECK(dtype != at::kDouble, "an NPU would silently compute this float64 in float32");
  return c10::dtype_or_default(dtype);
}

#define OPTIONS \
  std::optional<at::ScalarType> dtype, std::optional<at::Layout>, std::optional<at::Device>, \
      std::optional<bool>

at::Tensor empty(at::IntArrayRef size, OPTIONS, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, supported(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, OPTIONS) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, supported(dtype));
}

// A product that sums over nothing must still write zeros, and no manual promises that it does.
void refuse_an_empty_product(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const auto& name = op.schema().name();
  const bool adds = name == "aten::addmm" || name == "aten::addmv";
  if (!adds && name != "aten::mm" && name != "aten::bmm") return;
  const auto& left = torch::jit::peek(stack, adds, op.schema().arguments().size()).toTensor();
  TORCH_CHECK(left.size(-1), name, " got an empty product");
}

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_an_empty_product(op, *stack);
  // Host tensors are allowed as scalars, and in the optional lists that hold indices.
  for (const auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
    auto tensors = value.isTensorList() ? value.toTensorVector() : std::vector<at::Tensor>();
    if (value.isTensor()) tensors.push_back(value.toTensor());
    for (const auto& tensor : tensors) {
      TORCH_CHECK(
          !tensor.defined() || !tensor.is_cpu() || !tensor.dim(),
          op.schema().name(), " got tensors on both the npu and the cpu");
    }
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

const bool registered = [] {
  c10::SetAllocator(kNpu, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>());
}
