// torch's operators on the device. Each queues the CPU's kernel on the current stream.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device.h"

namespace simulated {

using Values = torch::jit::Stack;
using Convert = std::function<at::Tensor(const at::Tensor&)>;

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return {value.toTensor()};
  return value.isTensorList() ? value.toTensorVector() : std::vector<at::Tensor>{};
}

// Returns the value with `convert` applied to each tensor in it.
inline c10::IValue converted(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(converted(element, convert));
  return list;
}

// One call of an operator, whose arguments are on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Values arguments)
      : op_(op), arguments_(std::move(arguments)) {
    for (size_t i = 0; i < arguments_.size(); i++) {
      if (schema().arguments()[i].name() != "generator") continue;
      at::Generator source =
          arguments_[i].isNone() ? default_generator : arguments_[i].toGenerator();
      TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator");
      seed_ = {i, source.get<Generator>()->seed_for_a_kernel()};
    }
  }

  // Returns the call's results, whose values will come when the stream reaches its kernel.
  Values launch() {
    Values results = needs_a_trial() ? results_of_a_trial() : Values(schema().returns().size());
    std::vector<std::pair<size_t, at::Tensor>> outputs;  // each new tensor, by its result's index
    for (size_t i = 0; i < results.size(); i++) {
      if (const c10::AliasInfo* alias = schema().returns()[i].alias_info()) {
        results[i] = argument_with(*alias);
        continue;
      }
      results[i] = converted(results[i], [&](const at::Tensor& tried) {
        auto made =
            at::empty_strided(tried.sizes(), tried.strides(), tried.options().device(kDevice));
        outputs.emplace_back(i, as_kernels_see(made));
        return made;
      });
    }
    if (outputs.empty() && !schema().is_mutable()) return results;
    current_stream().launch(computation([op = op_, inputs = on_host(as_kernels_see), outputs] {
      Values values = inputs;
      std::vector<std::pair<at::Tensor, at::Tensor>> copies;
      for (size_t i = 0; i < values.size(); i++) {
        // A loss enlarges its output of one value before it reduces it, so it needs memory of its
        // own.
        if (!op.schema().arguments()[i].is_out() || !values[i].isTensor() ||
            values[i].toTensor().dim())
          continue;
        values[i] = copies.emplace_back(inputs[i].toTensor(), inputs[i].toTensor().clone()).second;
      }
      op.callBoxed(values);
      for (auto& [target, copy] : copies) target.copy_(copy);
      auto output = outputs.begin();
      while (output != outputs.end()) {
        for (const at::Tensor& value : tensors_in(values[output->first]))
          (output++)->second.copy_(value);
      }
    }));
    return results;
  }

 private:
  const c10::FunctionSchema& schema() const { return op_.schema(); }

  const c10::IValue& argument_with(const c10::AliasInfo& alias) const {
    auto& all = schema().arguments();
    auto has_it = [&](auto& argument) {
      return argument.alias_info() && *argument.alias_info() == alias;
    };
    return arguments_.at(std::find_if(all.begin(), all.end(), has_it) - all.begin());
  }

  bool is_an_unsized_output(size_t i) const {
    return schema().arguments()[i].is_out() && arguments_[i].isTensor() &&
           !arguments_[i].toTensor().numel();
  }

  bool needs_a_trial() const {
    for (size_t i = 0; i < arguments_.size(); i++) {
      if (is_an_unsized_output(i)) return true;
    }
    auto is_new = [](auto& result) { return !result.alias_info(); };
    return std::any_of(schema().returns().begin(), schema().returns().end(), is_new);
  }

  // Learns the results' shapes by running the kernel on zeros. If they depend on the values, as for
  // `item` and `nonzero`, the host waits for the stream, which it also does on CUDA.
  Values results_of_a_trial() {
    if (!op_.hasTag(at::Tag::data_dependent_output) && !op_.hasTag(at::Tag::dynamic_output_shape)) {
      try {
        return trial([](auto& tensor) { return at::zeros_like(as_kernels_see(tensor)); });
      } catch (const c10::Error&) {  // zeros are no valid input, or the call itself is wrong
      }
    }
    cudaStreamSynchronize(current_stream().end());
    return trial([](auto& tensor) { return as_kernels_see(tensor).clone(); });
  }

  Values trial(const Convert& convert) {
    Values inputs = on_host(convert), results = inputs;
    op_.callBoxed(results);
    for (size_t i = 0; i < inputs.size(); i++) {
      if (is_an_unsized_output(i)) arguments_[i].toTensor().resize_(inputs[i].toTensor().sizes());
    }
    return results;
  }

  // Returns the arguments for the CPU's kernel. Only scalars and indices may come from the host.
  Values on_host(const Convert& convert) const {
    Values values;
    for (size_t i = 0; i < arguments_.size(); i++) {
      values.push_back(converted(arguments_[i], [&](const at::Tensor& tensor) {
        if (tensor.is_cuda()) return convert(tensor);
        TORCH_CHECK(!tensor.dim() || schema().arguments()[i].name() == "indices",
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu in ",
                    schema().name());
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
      }));
      if (values[i].isDevice()) values[i] = at::Device(at::kCPU);
    }
    if (seed_) values[seed_->first] = at::detail::createCPUGenerator(seed_->second);
    return values;
  }

  c10::OperatorHandle op_;
  Values arguments_;
  std::optional<std::pair<size_t, uint64_t>> seed_;  // and the index of the generator's argument
};

// Whether the CPU's kernel serves as it is, since it reads no values or only calls other operators.
inline bool needs_no_kernel(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const std::string& name = schema.name();
  return (alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to" ||
         name == "aten::native_dropout";
}

inline void any_operator(const c10::OperatorHandle& op, Values* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(c10::DispatchKey::CPU),
                              "The simulated GPU cannot run ", op.schema().name());
  if (needs_no_kernel(op.schema()))
    return op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
  Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (c10::IValue& result : call.launch()) stack->push_back(std::move(result));
}

// Follows aten/src/ATen/native/cuda/Copy.cu, and CUDA's rules for memory that is not pinned: the
// host has finished with such memory when the call returns.
inline at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  auto is_pageable = [](auto& tensor) {
    return tensor.is_cpu() && !blocks.bytes_at(tensor.const_data_ptr());
  };
  at::Tensor source = is_pageable(from) ? from.clone() : as_kernels_see(from);
  source = source.expand(to.sizes());
  if (is_pageable(to)) {
    cudaStreamSynchronize(current_stream().end());
    return to.copy_(source);
  }
  current_stream().launch(
      computation([target = as_kernels_see(to), source] { target.copy_(source); }));
  if (!non_blocking && to.device() != from.device()) cudaStreamSynchronize(current_stream().end());
  return to;
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);
using Type = std::optional<at::ScalarType>;
using Format = std::optional<at::MemoryFormat>;

inline at::Tensor empty(at::IntArrayRef size, Type type, std::optional<at::Layout>,
                        std::optional<at::Device>, std::optional<bool>, Format format) {
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(type),
                                   format);
}

inline at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type,
                                std::optional<at::Layout>, std::optional<at::Device>,
                                std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys,
                                           c10::dtype_or_default(type));
}

inline const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef size, Format format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  size_t needed = at::detail::computeStorageNbytes(size, tensor.strides(), tensor.itemsize(),
                                                   tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

inline void record_stream(at::Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&any_operator>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", copy);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
  library.impl("resize_", resize);
}

}  // namespace simulated
