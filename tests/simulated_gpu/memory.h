// The device's memory, and pinned memory on the host.
//
// A tensor on the device has an address at which nothing is mapped, so host code that reads it
// crashes. Kernels look its real bytes up in a table.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>

#include "streams.h"

namespace simulated {

inline const at::Device kDevice(at::kCUDA, 0);
constexpr int kGarbage = 0xff;  // a NaN in every float type

struct Block {
  std::shared_ptr<char> bytes;  // a queued kernel keeps them alive
  size_t size;
  Stream* stream = nullptr;  // the stream that may reuse the block as soon as it is freed
};

class Blocks {
 public:
  void add(const void* address, Block block) {
    std::lock_guard lock(mutex_);
    blocks_[static_cast<const char*>(address)] = std::move(block);
  }

  void release(const void* address) {
    std::lock_guard lock(mutex_);
    Block block = blocks_.extract(static_cast<const char*>(address)).mapped();
    if (block.stream) freed_[block.stream].emplace_back(block.bytes, block.size);
  }

  // torch's allocator gives a freed block to the next tensor of the stream that allocated it,
  // without waiting for other streams, unless `record_stream` was called
  // (c10/cuda/CUDACachingAllocator.cpp). Here the next tensor overwrites every such block that some
  // kernel has yet to use.
  void reuse_freed(Stream& stream) {
    std::unique_lock lock(mutex_);
    auto freed = std::exchange(freed_[&stream], {});
    lock.unlock();
    std::erase_if(freed, [](auto& block) { return block.first.expired(); });
    if (freed.empty()) return;
    stream.launch([freed] {
      for (auto& [bytes, size] : freed) {
        if (auto in_use = bytes.lock()) std::memset(in_use.get(), kGarbage, size);
      }
    });
  }

  // Returns the real bytes behind an address, or null if it lies in no block.
  std::shared_ptr<char> bytes_at(const void* address) {
    std::lock_guard lock(mutex_);
    auto* entry = find(address);
    if (!entry) return nullptr;
    auto& [start, block] = *entry;
    return {block.bytes, block.bytes.get() + (static_cast<const char*>(address) - start)};
  }

  void forbid_reuse(const void* address) {
    std::lock_guard lock(mutex_);
    if (auto* entry = find(address)) entry->second.stream = nullptr;
  }

 private:
  std::pair<const char* const, Block>* find(const void* address) {
    auto entry = blocks_.upper_bound(static_cast<const char*>(address));
    if (entry == blocks_.begin()) return nullptr;
    --entry;
    return address < entry->first + entry->second.size ? &*entry : nullptr;
  }

  std::mutex mutex_;
  std::map<const char*, Block> blocks_;
  std::map<Stream*, std::vector<std::pair<std::weak_ptr<char>, size_t>>> freed_;
};

inline Blocks& blocks = *new Blocks;

inline std::shared_ptr<char> garbage(size_t size) {
  std::shared_ptr<char> bytes(static_cast<char*>(c10::alloc_cpu(size)), c10::free_cpu);
  std::memset(bytes.get(), kGarbage, size);
  return bytes;
}

inline void free_block(void* address) {
  if (!is_forked) blocks.release(address);
}

struct DeviceAllocator : c10::DeviceAllocator {
  at::DataPtr allocate(size_t size) override {
    static std::atomic<uintptr_t> next_address{uintptr_t{1} << 60};
    if (!size) return {nullptr, kDevice};
    auto* address = reinterpret_cast<void*>(next_address.fetch_add((size + 511) / 512 * 512));
    // A graph has memory of its own, which nothing else reuses.
    Stream* stream = current_stream().graph ? nullptr : &current_stream();
    if (stream) blocks.reuse_freed(*stream);
    blocks.add(address, {garbage(size), size, stream});
    return {address, address, free_block, kDevice};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    current_stream().launch([to = blocks.bytes_at(to), from = blocks.bytes_at(from), size] {
      std::memcpy(to.get(), from.get(), size);
    });
  }

  // Like torch's, this has no effect on memory that came from elsewhere, as through DLPack.
  void recordStream(const at::DataPtr& data, c10::Stream) override {
    if (data.get_deleter() == free_block) blocks.forbid_reuse(data.get());
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
};

struct PinnedAllocator : c10::Allocator {
  at::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, at::kCPU};
    auto bytes = garbage(size);
    blocks.add(bytes.get(), {bytes, size});
    return {bytes.get(), bytes.get(), free_block, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

inline void resize_storage(const c10::Storage& storage, size_t size) {
  at::DataPtr data = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) {
    device_allocator.copy_data(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// Returns a CPU tensor over the real bytes of a tensor that is on the device or pinned. Like a real
// kernel, it holds no reference to that tensor or its storage.
inline at::Tensor as_kernels_see(const at::Tensor& tensor) {
  auto options = at::TensorOptions(tensor.scalar_type()).device(at::kCPU);
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  auto bytes = blocks.bytes_at(tensor.const_data_ptr());
  TORCH_CHECK(bytes, "CUDA error: an illegal memory access was encountered");
  auto seen =
      at::from_blob(bytes.get(), tensor.sizes(), tensor.strides(), [bytes](void*) {}, options);
  seen._set_conj(tensor.is_conj());
  seen._set_neg(tensor.is_neg());
  return seen;
}

}  // namespace simulated
