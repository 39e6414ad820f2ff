// The calls of ProcessGroupNCCL. Each says which tensor goes to which rank, and what is then
// summed.
#pragma once

#include "process_group.h"

namespace simulated {

// Returns the reduction of the rows.
inline at::Tensor reduced(const at::Tensor& rows, c10d::ReduceOp::RedOpType op) {
  at::Tensor total = rows[0].clone();
  for (int64_t row = 1; row < rows.size(0); row++) {  // like NCCL, it rounds after each step
    if (op == c10d::ReduceOp::PRODUCT)
      total.mul_(rows[row]);
    else if (op == c10d::ReduceOp::MIN)
      total = total.minimum(rows[row]);
    else if (op == c10d::ReduceOp::MAX)
      total = total.maximum(rows[row]);
    else
      total.add_(rows[row]);
  }
  return op == c10d::ReduceOp::AVG ? total / rows.size(0) : total;
}

class ProcessGroupNCCL : public GroupBase {
  using OpType = c10d::OpType;
  using Sizes = std::vector<int64_t>;

 public:
  using GroupBase::GroupBase;

  // split: every rank of this group must call it, and the members connect at once.
  c10::intrusive_ptr<c10d::Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
      const c10::intrusive_ptr<c10d::Backend::Options>& given) override {
    size_t rank = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
    if (rank == ranks.size()) {
      split_without_joining();
      return {};
    }
    auto its_options = c10::dynamic_intrusive_pointer_cast<Options>(given);
    its_options->split_from =
        c10::intrusive_ptr<c10d::Backend>::unsafe_reclaim_from_nonowning(this);
    its_options->split_color = ranks[0];
    auto group = c10::make_intrusive<ProcessGroupNCCL>(store, rank, ranks.size(), its_options);
    group->eagerConnectSingleDevice(kDevice);
    return group;
  }

  // barrier: an allreduce of one value. Unless it is asynchronous, the host then waits in this call
  // for all the work on its stream.
  WorkPointer barrier(const c10d::BarrierOptions& o) override {
    at::Tensor value = at::zeros({1}, kDevice);
    Plan plan = reduction(to_all(value), value, c10d::ReduceOp::SUM);
    auto work = collective(OpType::ALLREDUCE, o.asyncOp, plan, {}, {value});
    if (work)
      work->is_barrier = true;
    else
      cudaStreamSynchronize(current_stream().end());
    return work;
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& o) override {
    Plan plan;
    for (auto& tensor : tensors) plan.add(reduction(to_all(tensor), tensor, o.reduceOp));
    return collective(OpType::ALLREDUCE, o.asyncOp, plan, {}, tensors);
  }

  WorkPointer allreduce_coalesced(Tensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& o) override {
    return allreduce(tensors, o);
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& o) override {
    Tensors sent = with_one(o.rootRank, tensors[0]);
    Plan plan = rank_ == o.rootRank ? reduction(sent, tensors[0], o.reduceOp) : exchange(sent, {});
    return collective(OpType::REDUCE, o.asyncOp, plan, {}, tensors);
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& o) override {
    Plan plan = exchange(rank_ == o.rootRank ? to_all(tensors[0]) : Tensors{},
                         with_one(o.rootRank, tensors[0]));
    return collective(OpType::BROADCAST, o.asyncOp, plan, {}, tensors);
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& o) override {
    return collective(OpType::ALLGATHER, o.asyncOp, exchange(to_all(inputs[0]), outputs[0]), inputs,
                      outputs[0]);
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& o) override {
    Plan plan;
    for (size_t i = 0; i < inputs.size(); i++) {
      TORCH_CHECK_VALUE(inputs[i].numel() * size_ == outputs[i].numel(),
                        "output tensor size must be equal to world_size times input tensor size");
      plan.add(exchange(to_all(inputs[i]), parts_of(outputs[i])));
    }
    return collective(OpType::_ALLGATHER_BASE, o.asyncOp, plan, inputs, outputs);
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& o) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, o);
  }

  WorkPointer reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ReduceScatterOptions& o) override {
    Plan plan = reduction(inputs[0], outputs[0], o.reduceOp);
    return collective(OpType::REDUCE_SCATTER, o.asyncOp, plan, inputs[0], outputs);
  }

  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& o) override {
    Plan plan;
    for (size_t i = 0; i < inputs.size(); i++)
      plan.add(reduction(parts_of(inputs[i]), outputs[i], o.reduceOp));
    return collective(OpType::_REDUCE_SCATTER_BASE, o.asyncOp, plan, inputs, outputs);
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& o) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, o);
  }

  WorkPointer gather(std::vector<Tensors>& outputs, Tensors& inputs,
                     const c10d::GatherOptions& o) override {
    Tensors parts = rank_ == o.rootRank ? outputs[0] : Tensors{};
    return collective(OpType::GATHER, o.asyncOp, exchange(with_one(o.rootRank, inputs[0]), parts),
                      inputs, parts);
  }

  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                      const c10d::ScatterOptions& o) override {
    Tensors parts = rank_ == o.rootRank ? inputs[0] : Tensors{};
    return collective(OpType::SCATTER, o.asyncOp, exchange(parts, with_one(o.rootRank, outputs[0])),
                      parts, outputs);
  }

  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& o) override {
    return collective(OpType::ALLTOALL, o.asyncOp, exchange(inputs, outputs), inputs, outputs);
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_sizes,
                            Sizes& input_sizes, const c10d::AllToAllOptions& o) override {
    Plan plan = exchange(parts_of(input, input_sizes), parts_of(output, output_sizes));
    return collective(OpType::ALLTOALL_BASE, o.asyncOp, plan, {input}, {output});
  }

  // NCCL has no tags.
  WorkPointer send(Tensors& tensors, int peer, int) override {
    return message(tensors[0], peer, true);
  }
  WorkPointer recv(Tensors& tensors, int peer, int) override {
    return message(tensors[0], peer, false);
  }

 private:
  // These three return a tensor for each peer. An undefined tensor stands for nothing.
  Tensors to_all(const at::Tensor& tensor) const { return Tensors(size_, tensor); }

  Tensors with_one(int peer, const at::Tensor& tensor) const {
    Tensors tensors(size_);
    tensors.at(peer) = tensor;
    return tensors;
  }

  Tensors parts_of(const at::Tensor& tensor, const Sizes& sizes = {}) const {
    return sizes.empty() ? tensor.view({size_, tensor.numel() / size_}).unbind()
                         : tensor.split_with_sizes(sizes);
  }

  // check_gpu_single_tensor
  static at::Tensor checked(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_cuda(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()),
                      "Tensors must be contiguous");
    return as_kernels_see(tensor);
  }

  static Plan exchange(const Tensors& sent, const Tensors& received) {
    Plan plan;
    for (bool sends : {true, false}) {
      const Tensors& tensors = sends ? sent : received;
      for (int peer = 0; peer < std::ssize(tensors); peer++) {
        if (tensors[peer].defined())
          plan.transfers.push_back({{"collectives", peer, sends}, checked(tensors[peer])});
      }
    }
    return plan;
  }

  // Sends those tensors, receives one from every rank, and puts their reduction in `output`.
  Plan reduction(const Tensors& sent, const at::Tensor& output,
                 c10d::ReduceOp::RedOpType op) const {
    TORCH_CHECK_VALUE(op <= c10d::ReduceOp::MAX, "Cannot use that ReduceOp with NCCL");
    at::Tensor flat = checked(output).as_strided({output.numel()}, {1});
    at::Tensor rows = at::zeros({size_, flat.numel()}, flat.options());
    Plan plan = exchange(sent, {});
    for (int peer = 0; peer < size_; peer++)
      plan.transfers.push_back({{"collectives", peer, false}, rows[peer]});
    plan.sums.push_back([=] { flat.copy_(reduced(rows, op)); });
    return plan;
  }
};

}  // namespace simulated
