// Streams. Each is a thread that runs kernels in order, and later than the calls that queued them.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <vector>

namespace simulated {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Kernel = std::function<void()>;

// A kernel starts this long after its launch, or as soon as something waits for it. So a reader
// that forgets to wait finds old values, and one that waits loses no time.
constexpr auto kLateness = 20ms;

// The kernels that a CUDA graph has captured. One list serves all the streams of the capture.
struct Graph {
  std::vector<Kernel> kernels;
  bool is_invalid = false;
};

class Stream;

// A place in a stream's queue, which is what an event records.
struct Position {
  Stream* stream = nullptr;
  uint64_t count = 0;
  Graph* graph = nullptr;  // set if the stream was being captured
};

class Stream {
 public:
  std::atomic<Graph*> graph{nullptr};  // while this is set, kernels are captured and do not run

  void launch(Kernel kernel) {
    std::lock_guard lock(mutex_);
    if (graph) return graph.load()->kernels.push_back(std::move(kernel));
    if (launched_++ == 0) std::thread(&Stream::run, this).detach();
    queue_.emplace_back(Clock::now() + kLateness, std::move(kernel));
    if (queue_.size() == 1) changed_.notify_all();
  }

  Position end() { return {this, launched_, graph}; }

  // Makes this stream's later kernels wait. Waiting for a captured stream joins its capture.
  void wait_for(Position other) {
    if (other.graph) {
      graph = other.graph;
    } else if (other.stream && other.stream != this && other.stream->finished_ < other.count) {
      launch([other] { other.stream->sleep_until(other.count); });
    }
  }

  // Asking also makes the stream catch up.
  bool has_finished(uint64_t count) {
    if (finished_ >= count) return true;
    std::lock_guard lock(mutex_);
    if (awaited_ < count) {
      awaited_ = count;
      changed_.notify_all();
    }
    return false;
  }

 private:
  void sleep_until(uint64_t count) {
    has_finished(count);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= count; });
  }

  void run() {
    pthread_setname_np(pthread_self(), "cuda-stream");
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      changed_.wait_until(lock, queue_.front().first, [&] { return awaited_ > finished_; });
      Kernel kernel = std::move(queue_.front().second);
      queue_.pop_front();
      lock.unlock();
      kernel();
      kernel = nullptr;
      lock.lock();
      finished_++;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<Clock::time_point, Kernel>> queue_;
  std::atomic<uint64_t> launched_{0}, finished_{0};
  uint64_t awaited_ = 0;
};

// Stream 0 is the default one. torch hands out the other 32 in turn (c10/cuda/CUDAStream.cpp).
// They are never destroyed, since their threads outlive the program's last line.
constexpr int kStreamCount = 33;
inline Stream* const streams = new Stream[kStreamCount];
inline thread_local int current_stream_id = 0;

inline Stream& current_stream() { return streams[current_stream_id]; }

inline int next_stream_id() {
  static std::atomic<int> taken{0};
  return 1 + taken++ % (kStreamCount - 1);
}

inline std::atomic<bool> is_forked{false};  // a forked child has none of the streams' threads
inline std::atomic<const std::string*> kernel_error{nullptr};
// The process takes this as it exits, so that no kernel runs while torch is being unloaded.
inline auto& computing = *new std::shared_mutex;

// Wraps a kernel that calls torch. If it fails, each later wait raises its error, as on CUDA.
inline Kernel computation(Kernel kernel) {
  return [kernel = std::move(kernel)] {
    std::shared_lock lock(computing);
    c10::InferenceMode any_tensor_may_be_written;
    try {
      kernel();
    } catch (const std::exception& error) {
      kernel_error = new std::string(error.what());
    }
  };
}

// CUDA's rule for cudaStreamCaptureModeGlobal: while any thread captures a graph, a query by any
// thread spoils that capture, unless the asking thread has chosen another mode.
inline std::atomic<Graph*> global_capture{nullptr};
inline thread_local int capture_mode = 0;

inline bool query(Position position) {
  if (Graph* graph = position.graph ? position.graph
                     : capture_mode ? nullptr
                                    : global_capture.load()) {
    graph->is_invalid = true;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
  }
  bool is_done = !position.stream || position.stream->has_finished(position.count);
  TORCH_CHECK(!kernel_error, "CUDA error: a kernel failed: ", *kernel_error.load());
  return is_done;
}

// These two have CUDA's names, since the watchdog calls one and finds the other in native stacks.
extern "C" int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

// CUDA's waits spin by default, so a rank that waits for its GPU looks busy.
extern "C" void cudaStreamSynchronize(Position position) {
  while (!query(position)) sched_yield();
}

inline void synchronize_device() {
  for (int id = 0; id < kStreamCount; id++) cudaStreamSynchronize(streams[id].end());
}

}  // namespace simulated
