// Follows ProcessGroupNCCL, in PyTorch's torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp: when it
// connects, on which stream a call runs, what it returns, and how it times out. Each comment names
// the function there. Its flight recorder and heartbeat monitor are left out.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <list>
#include <random>

#include "work.h"

namespace simulated {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

inline int number_in(const char* variable, int fallback) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : fallback;
}

class GroupBase : public c10d::Backend {
 public:
  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options("nccl", 10min) {}  // kProcessGroupNCCLDefaultTimeout
    bool is_high_priority_stream = false;
    c10::intrusive_ptr<c10d::Backend> split_from;
    int split_color = 0;
  };

  const c10::intrusive_ptr<Options> options;

  // The constructor connects nothing. Under TORCH_NCCL_BLOCKING_WAIT it starts no watchdog.
  GroupBase(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
            c10::intrusive_ptr<Options> given)
      : Backend(rank, size), options(std::move(given)), store_(std::move(store)) {
    if (!blocks_in_wait_) watchdog_ = std::thread(&GroupBase::watch, this);
  }

  // The destructor aborts a group that was not shut down.
  ~GroupBase() override {
    if (!is_ending_ && !is_forked) abort();
    if (watchdog_.joinable()) is_forked ? watchdog_.detach() : watchdog_.join();
  }

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collective_count_; }
  c10d::ErrorType getError() override { return error_; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }

  // eagerConnectSingleDevice, which torch calls for a group that was given a `device_id`.
  void eagerConnectSingleDevice(at::Device) override {
    connection_to_all();
    is_eager_ = true;
  }

  // performNocolorSplit, which torch calls on the ranks that are not in a new group.
  void split_without_joining() { connection_to_all().communicator->split(-1); }
  int split_count() { return is_eager_ ? connection_to_all().communicator->split_count : 0; }

  void startCoalescing() override { batch_.emplace(); }

  // endCoalescing: the whole batch is one kernel with one work. The host may wait here for a peer.
  WorkPointer endCoalescing() override {
    Batch batch = *std::exchange(batch_, std::nullopt);
    if (!batch.connection) return {};
    auto work = new_work(c10d::OpType::COALESCED, *batch.connection);
    work->stashed = batch.stashed;
    batch.connection->communicator->launch(batch.plan, streams[batch.stream_id]);
    finish_launch(work, batch.connection->stream_id);  // also if the kernel went to another stream
    return batch.is_async ? work : nullptr;
  }

  // shutdown waits for all calls, with no timeout of its own.
  void shutdown() override {
    for (auto& communicator : communicators()) communicator->flush();
    is_ending_ = true;
    if (watchdog_.joinable()) watchdog_.join();
  }

  void abort() override {
    is_ending_ = true;
    for (auto& communicator : communicators()) communicator->abort();
  }

 protected:
  // collective: a call with async_op=False runs on the current stream, and returns no work.
  c10::intrusive_ptr<WorkNCCL> collective(c10d::OpType type, bool is_async, Plan plan,
                                          const Tensors& inputs, const Tensors& outputs) {
    Connection& connection = connection_to_all();
    collective_count_++;
    int stream_id = is_async ? connection.stream_id : current_stream_id;
    streams[stream_id].wait_for(current_stream().end());
    auto work = new_work(type, connection);
    work->outputs = outputs;
    Tensors& stashed = batch_ ? batch_->stashed : work->stashed;
    if (is_async) {
      stashed.insert(stashed.end(), inputs.begin(), inputs.end());
      stashed.insert(stashed.end(), outputs.begin(), outputs.end());
    }
    if (batch_) {  // this work is never given to the watchdog, and has no end event
      batch_->add(connection, stream_id, is_async, plan);
      work->complete_future(stream_id);
    } else {
      connection.communicator->launch(plan, streams[stream_id]);
      finish_launch(work, stream_id);
    }
    return is_async ? work : nullptr;
  }

  // pointToPoint: a lone message of a lazy group gets a communicator for its two ranks. A message
  // in a batch returns no work.
  WorkPointer message(const at::Tensor& tensor, int peer, bool sends) {
    bool is_pair = !is_eager_ && !batch_;
    Connection& connection = is_pair ? connection_to(peer) : connection_to_all();
    streams[connection.stream_id].wait_for(current_stream().end());
    device_allocator.recordStream(tensor.storage().data_ptr(),
                                  stream_with_id(connection.stream_id));
    auto work = new_work(sends ? c10d::OpType::SEND : c10d::OpType::RECV, connection);
    Link link{"messages", is_pair ? peer > rank_ : peer, sends};
    Plan plan{{{link, as_kernels_see(tensor)}}};
    if (batch_) {
      batch_->add(connection, connection.stream_id, true, plan);
      return {};
    }
    work->outputs = {tensor};
    connection.communicator->launch(plan, streams[connection.stream_id]);
    finish_launch(work, connection.stream_id);
    return work;
  }

 private:
  struct Connection {
    std::shared_ptr<Communicator> communicator;
    int stream_id;
  };

  struct Batch {
    Connection* connection = nullptr;
    int stream_id = 0;
    bool is_async = false;
    Plan plan;
    Tensors stashed;

    void add(Connection& its_connection, int its_stream_id, bool it_is_async, const Plan& more) {
      connection = &its_connection;
      stream_id = its_stream_id;
      is_async = it_is_async;
      plan.add(more);
    }
  };

  Connection& connection_to_all() { return connection("all", rank_, size_); }

  Connection& connection_to(int peer) {
    return connection(c10::str(std::min(peer, rank_), ":", std::max(peer, rank_)), rank_ > peer, 2);
  }

  // initNCCLComm: the first call that needs a communicator blocks until all its ranks have come.
  Connection& connection(const std::string& key, int rank, int size) {
    if (!connections_.contains(key)) {
      auto* parent = key == "all" ? static_cast<GroupBase*>(options->split_from.get()) : nullptr;
      std::string id = parent
                           ? parent->connection_to_all().communicator->split(options->split_color)
                           : broadcast_id(key, rank);
      auto communicator = std::make_shared<Communicator>(id, rank, size);
      std::lock_guard lock(connections_mutex_);
      connections_[key] = {communicator, next_stream_id()};
    }
    return connections_.at(key);
  }

  // broadcastUniqueNCCLID: the store's timeout applies to this wait for the first rank.
  std::string broadcast_id(const std::string& key, int rank) {
    if (rank == 0) store_->set(key, c10::str(getpid(), "-", std::random_device()()));
    try {
      return store_->get_to_str(key);
    } catch (const std::exception& error) {
      C10_THROW_ERROR(DistBackendError,
                      c10::str("[", rank_,
                               "] is setting up NCCL communicator and "
                               "retrieving ncclUniqueId from [0], but got error: ",
                               error.what()));
    }
  }

  std::vector<std::shared_ptr<Communicator>> communicators() {
    std::lock_guard lock(connections_mutex_);
    std::vector<std::shared_ptr<Communicator>> all;
    for (auto& [_, connection] : connections_) all.push_back(connection.communicator);
    return all;
  }

  c10::intrusive_ptr<WorkNCCL> new_work(c10d::OpType type, const Connection& connection) {
    // NCCLComm::getNcclComm, in NCCLUtils.cpp
    TORCH_CHECK_WITH(DistBackendError, !connection.communicator->is_aborted,
                     "NCCL communicator was aborted on rank ", rank_, ". ");
    auto work = c10::make_intrusive<WorkNCCL>(rank_, type);
    work->communicator = connection.communicator;
    work->timeout = options->timeout;
    work->blocks_in_wait = blocks_in_wait_;
    return work;
  }

  // workEnqueue, which a captured call skips. It also frees the tensors of works that are done.
  void finish_launch(const c10::intrusive_ptr<WorkNCCL>& work, int stream_id) {
    work->end = streams[stream_id].end();
    work->complete_future(stream_id);
    if (work->end.graph || blocks_in_wait_) return;
    std::list<c10::intrusive_ptr<WorkNCCL>> done;
    {
      std::lock_guard lock(works_mutex_);
      done.swap(done_);
      works_.push_back(work);
    }
    for (auto& earlier : done) earlier->unstash();
  }

  // Watchdog::runLoop
  void watch() {
    pthread_setname_np(pthread_self(), "pt_nccl_watchdg");
    capture_mode = 1;  // cudaStreamCaptureModeThreadLocal
    for (bool is_idle = false; !(is_idle && is_ending_); std::this_thread::sleep_for(100ms)) {
      std::lock_guard lock(works_mutex_);
      std::erase_if(works_, [&](auto& work) {
        if (!is_ending_) work->check_for_errors();
        if (work->exception())
          give_up(*work, c10d::ErrorType::COMM_ERROR);
        else if (work->check_timeout(work->timeout))
          give_up(*work, c10d::ErrorType::TIMEOUT);
        if (!work->isCompleted()) return false;
        if (query(work->end)) work->set_outcome(c10d::WorkResult::SUCCESS);
        done_.push_back(work);
        return true;
      });
      is_idle = works_.empty();
    }
  }

  // Watchdog::runLoop: it leaves a minute for dumps, and then does as the variable says. The
  // default is to abort only the process. torchrun sets the variable to abort the communicators
  // first.
  void give_up(WorkNCCL& work, c10d::ErrorType error) {
    enum { kNoHandling, kTearDown, kCleanUpOnly, kSkipCleanUp };
    if (error_ == c10d::ErrorType::SUCCESS) error_ = error;
    std::this_thread::sleep_for(4ms * number_in("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15'000));
    if (error_handling_ == kTearDown || error_handling_ == kCleanUpOnly) {
      for (auto& communicator : communicators()) communicator->abort();
    }
    if (error_handling_ == kTearDown || error_handling_ == kSkipCleanUp) {
      std::rethrow_exception(work.exception());  // nothing catches it, so the process gets SIGABRT
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  const bool blocks_in_wait_ = number_in("TORCH_NCCL_BLOCKING_WAIT", 0);
  const int error_handling_ = number_in("TORCH_NCCL_ASYNC_ERROR_HANDLING", 3);
  bool is_eager_ = false;
  uint64_t collective_count_ = 0;
  std::optional<Batch> batch_;
  std::atomic<c10d::ErrorType> error_{c10d::ErrorType::SUCCESS};
  std::atomic<bool> is_ending_{false};
  std::mutex connections_mutex_, works_mutex_;
  std::map<std::string, Connection> connections_;
  std::list<c10::intrusive_ptr<WorkNCCL>> works_, done_;
  std::thread watchdog_;
};

}  // namespace simulated
