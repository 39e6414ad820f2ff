// Follows ProcessGroupNCCL::WorkNCCL, in PyTorch's
// torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp. Each comment names the function there.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <iostream>

#include "communicator.h"
#include "device.h"

namespace simulated {

using Future = c10::ivalue::Future;
using Tensors = std::vector<at::Tensor>;

struct WorkNCCL : c10d::Work {
  std::shared_ptr<Communicator> communicator;
  std::chrono::milliseconds timeout;
  bool blocks_in_wait = false;
  bool is_barrier = false;
  Position end;  // the end event. A call inside a coalescing block never records it
  Tensors outputs;
  Tensors stashed;  // keeps the allocator from reusing them before NCCL's stream is done

  WorkNCCL(int rank, c10d::OpType type) : Work(rank, type) {}

  // isCompleted: a work that has failed or timed out is complete too.
  bool isCompleted() override {
    if (!communicator->is_aborted) check_for_errors();
    return exception() || query(end);
  }

  // checkAndSetException
  void check_for_errors() {
    if (!communicator->lost_a_peer) return;
    fail(c10d::WorkResult::COMM_ERROR,
         "NCCL error: remote process exited or there was a network error\nncclRemoteError");
  }

  // checkTimeout: the time counts from the call, and not from the start of its kernel.
  bool check_timeout(std::chrono::milliseconds limit) {
    if (Clock::now() - began_ < limit) return false;
    fail(c10d::WorkResult::TIMEOUT,
         c10::str("[Rank ", rank_,
                  "] Watchdog caught collective operation timeout: WorkNCCL(OpType=",
                  c10d::opTypeToString(opType_), ", Timeout(ms)=", limit.count(), ")"));
    return true;
  }

  // wait: by default only the current stream waits. The host waits too under
  // TORCH_NCCL_BLOCKING_WAIT, with a timeout, and for a barrier.
  bool wait(std::chrono::milliseconds limit) override {
    synchronize();
    if (blocks_in_wait || limit != kNoTimeout) {
      while (!isCompleted() && !check_timeout(limit == kNoTimeout ? timeout : limit)) {
        std::this_thread::sleep_for(1ms);
      }
    } else if (is_barrier && !isCompleted()) {
      cudaStreamSynchronize(current_stream().end());
    }
    if (exception()) {
      abort();
      std::rethrow_exception(exception());
    }
    return true;
  }

  // synchronizeStream
  void synchronize() override {
    current_stream().wait_for(end);
    unstash();
  }

  void unstash() {
    Tensors released;
    std::lock_guard lock(mutex_);
    released.swap(stashed);
  }

  void abort() override { communicator->abort(); }
  Tensors result() override { return outputs; }

  // collective: this future is complete at once. Its callbacks' streams wait for NCCL's stream.
  void complete_future(int stream_id) {
    c10::StreamGuard on_that_stream(stream_with_id(stream_id));
    future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::vector{kDevice});
    future_->markCompleted(outputs);
  }
  c10::intrusive_ptr<Future> getFuture() override { return future_; }

  // Watchdog::runLoop: only that thread gives this future the value of success.
  c10::intrusive_ptr<Future> getFutureResult() override { return outcome_; }
  void set_outcome(c10d::WorkResult outcome) {
    if (!has_outcome_.exchange(true)) outcome_->markCompleted(static_cast<int>(outcome));
  }

 private:
  void fail(c10d::WorkResult outcome, const std::string& message) {
    {
      std::lock_guard lock(mutex_);
      if (exception_) return;
      exception_ = std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, message));
    }
    std::cerr << message + "\n";
    set_outcome(outcome);
  }

  const Clock::time_point began_ = Clock::now();
  c10::intrusive_ptr<Future> future_;
  c10::intrusive_ptr<Future> outcome_ = c10::make_intrusive<Future>(c10::AnyEnumType::get());
  std::atomic<bool> has_outcome_{false};
};

}  // namespace simulated
