// Tells torch that it has a CUDA device, with streams, events and a random generator.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "memory.h"

namespace simulated {

inline c10::Stream stream_with_id(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

struct Event {
  Position position;
  std::shared_ptr<Clock::time_point> reached_at;  // only for an event that was made for timing
};

// torch.Stream, torch.Event, torch.accelerator, autograd and futures all go through this.
struct Guard : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return at::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return !visible || *visible == '0';
  }
  at::Device getDevice() const override { return kDevice; }
  void setDevice(at::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  void uncheckedSetDevice(at::Device) const noexcept override {}
  at::Device exchangeDevice(at::Device device) const override {
    setDevice(device);
    return kDevice;
  }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize_device(); }

  c10::Stream getStream(at::Device) const override { return stream_with_id(current_stream_id); }
  c10::Stream getDefaultStream(at::Device) const override { return stream_with_id(0); }
  c10::Stream getNewStream(at::Device, int) const override {
    return stream_with_id(next_stream_id());
  }
  c10::Stream getStreamFromGlobalPool(at::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with_id(std::exchange(current_stream_id, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return query(streams[stream.id()].end());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    cudaStreamSynchronize(streams[stream.id()].end());
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return streams[stream.id()].graph;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator.recordStream(data, stream);
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (!*handle) *handle = new Event;
    auto& event = *static_cast<Event*>(*handle);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      event.reached_at = std::make_shared<Clock::time_point>();
      streams[stream.id()].launch([time = event.reached_at] { *time = Clock::now(); });
    }
    event.position = streams[stream.id()].end();
  }
  void block(void* event, const c10::Stream& stream) const override {
    streams[stream.id()].wait_for(position_of(event));
  }
  bool queryEvent(void* event) const override { return query(position_of(event)); }
  void synchronizeEvent(void* event) const override { cudaStreamSynchronize(position_of(event)); }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    auto time = [](void* event) { return *static_cast<Event*>(event)->reached_at; };
    return std::chrono::duration<double, std::milli>(time(second) - time(first)).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  static Position position_of(void* event) {
    return event ? static_cast<Event*>(event)->position : Position{};
  }
};

// As on CUDA, the state is a seed and an offset, which advances when a kernel is launched.
struct Generator : c10::GeneratorImpl {
  std::array<int64_t, 2> state{c10::default_rng_seed_val, 0};

  Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  uint64_t seed_for_a_kernel() { return state[0] * 1'000'003ULL + ++state[1]; }
  void set_current_seed(uint64_t seed) override { state = {static_cast<int64_t>(seed), 0}; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state.data(), bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::Tensor bytes = at::empty({sizeof state}, at::kByte);
    std::memcpy(bytes.data_ptr(), state.data(), sizeof state);
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* clone = new Generator;
    clone->state = state;
    return clone;
  }
};

inline const at::Generator& default_generator = *new at::Generator(at::make_generator<Generator>());
inline std::atomic<bool> has_context{false};

// PyTorch's wrapper requires a timer for its statistics, which no test reads.
struct NoTimer : c10d::Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace simulated

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return deviceCount(); }
  bool isAvailable() const override { return deviceCount(); }
  DeviceIndex deviceCount() const override { return simulated::Guard().deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return simulated::has_context; }
  Device getDeviceFromPtr(void*) const override { return simulated::kDevice; }
  bool isPinnedPtr(const void* data) const override { return !!simulated::blocks.bytes_at(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::pinned_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return simulated::default_generator;
  }
  Generator getNewGenerator(DeviceIndex) const override {
    return make_generator<simulated::Generator>();
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, simulated::Guard)
REGISTER_ALLOCATOR(kCUDA, &simulated::device_allocator)

}  // namespace at

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simulated::NoTimer)
}
