// What NCCL itself does: it connects ranks, and launches kernels that move bytes between them.
//
// Like NCCL, it has no timeout and compares no arguments. Ranks that disagree hang, or get wrong
// values. The bytes travel through Unix sockets, so all ranks must be on one host.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <set>
#include <span>

#include "memory.h"

namespace simulated {

// One direction between this rank and a peer. As in NCCL, messages have other connections than
// collectives. `use` tells them apart.
struct Link {
  std::string use;
  int peer;
  bool sends;
  auto operator<=>(const Link&) const = default;
};

// What one kernel does: all of its transfers at once, and then its sums.
struct Plan {
  std::vector<std::pair<Link, at::Tensor>> transfers;
  std::vector<Kernel> sums;

  void add(Plan other) {
    transfers.insert(transfers.end(), other.transfers.begin(), other.transfers.end());
    sums.insert(sums.end(), other.sums.begin(), other.sums.end());
  }
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  const int rank, size;
  int split_count = 0;
  std::atomic<bool> is_aborted{false};
  std::atomic<bool> lost_a_peer{false};  // what ncclCommGetAsyncError gives as ncclRemoteError

  // ncclCommInitRank, which returns when every rank has come.
  Communicator(std::string id, int rank, int size) : rank(rank), size(size), id_(std::move(id)) {
    connect(links_to_all("collectives"));
    refuse_a_shared_gpu();
  }

  ~Communicator() {
    for (auto& [_, socket] : sockets_) close(socket);
  }

  // ncclCommSplit, which needs every rank of this communicator, also those that join no new one.
  // Returns the id of the communicator for that colour.
  std::string split(int colour) {
    std::string name = "split" + std::to_string(++split_count);
    connect(links_to_all(name));
    return std::to_string(std::hash<std::string>{}(id_ + name + "/" + std::to_string(colour)));
  }

  // ncclGroupEnd. The host waits until each peer that is new for a message has come too (NCCL's
  // src/group.cc, ncclP2PPreconnectFunc).
  void launch(Plan plan, Stream& stream) {
    std::set<Link> links;
    for (auto& [link, _] : plan.transfers) links.insert(link);
    connect(links);
    // A communicator's kernels run in the order of their launches, whatever their streams. With
    // this variable, so do those of all communicators. Without it CUDA may still run only one at a
    // time.
    static const bool has_one_order = c10::utils::check_env("NCCL_LAUNCH_ORDER_IMPLICIT") == true;
    static std::mutex launching;
    static Position latest_of_all;
    std::lock_guard lock(launching);
    if (!stream.graph) stream.wait_for(has_one_order ? latest_of_all : latest_);
    stream.launch([self = shared_from_this(), plan] {
      self->move_bytes(plan);
      for (const Kernel& sum : plan.sums) computation(sum)();
    });
    if (!stream.graph) latest_ = latest_of_all = stream.end();
  }

  // ncclCommFinalize.
  void flush() {
    while (!query(latest_)) std::this_thread::sleep_for(1ms);
  }

  // ncclCommAbort. The kernels end at once with whatever values they have, so their events fire and
  // the program runs on, while this call still waits for NCCL's proxy thread.
  void abort() {
    if (is_aborted.exchange(true)) return;
    std::this_thread::sleep_for(500ms);
    std::lock_guard lock(mutex_);
    for (auto& [_, socket] : sockets_) shutdown(socket, SHUT_RDWR);
  }

 private:
  std::set<Link> links_to_all(const std::string& use) const {
    std::set<Link> links;
    for (int peer = 0; peer < size; peer++) links.insert({{use, peer, true}, {use, peer, false}});
    return links;
  }

  // Returns an abstract address, which needs no file.
  sockaddr_un address_of(const Link& link) const {
    auto [from, to] = link.sends ? std::pair(rank, link.peer) : std::pair(link.peer, rank);
    sockaddr_un address{AF_UNIX};
    c10::str("nccl/", id_, "/", link.use, "/", from, "-", to).copy(address.sun_path + 1, 100);
    return address;
  }

  void connect(std::set<Link> links) {
    std::map<Link, int> waiting;
    for (const Link& link : links) {
      if (socket_of(link) >= 0) continue;
      int socket = waiting[link] = ::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
      sockaddr_un address = address_of(link);
      TORCH_CHECK(link.sends ||
                  !(bind(socket, (sockaddr*)&address, sizeof address) || listen(socket, 1)));
    }
    while (std::erase_if(waiting,
                         [&](auto& entry) { return try_to_connect(entry.first, entry.second); }),
           !waiting.empty() && !is_aborted) {
      std::this_thread::sleep_for(5ms);
    }
  }

  bool try_to_connect(const Link& link, int socket) {
    sockaddr_un address = address_of(link);
    int connected = !link.sends ? accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)
                    : ::connect(socket, (sockaddr*)&address, sizeof address) ? -1
                                                                             : socket;
    if (connected < 0) return false;
    if (connected != socket) close(socket);
    std::lock_guard lock(mutex_);
    sockets_[link] = connected;
    return true;
  }

  int socket_of(const Link& link) {
    std::lock_guard lock(mutex_);
    return sockets_.contains(link) ? sockets_[link] : -1;
  }

  // There is one GPU, so each rank must claim a host of its own (NCCL's src/init.cc).
  void refuse_a_shared_gpu() {
    int64_t own = std::hash<std::string>{}(c10::utils::get_env("NCCL_HOSTID").value_or(""));
    at::Tensor hosts = at::zeros({size}, at::kLong);
    Plan plan;
    for (const Link& link : links_to_all("collectives")) {
      plan.transfers.emplace_back(link,
                                  link.sends ? at::full({1}, own, at::kLong) : hosts[link.peer]);
    }
    move_bytes(plan);
    TORCH_CHECK_WITH(DistBackendError, std::get<0>(at::_unique(hosts)).numel() == size,
                     "NCCL error: invalid usage\nLast error:\nDuplicate GPU detected");
  }

  // A small send ends before it is received, since it fits in a buffer. If a peer is lost, the
  // kernel stays until it is aborted.
  void move_bytes(const Plan& plan) {
    std::map<Link, std::deque<std::span<char>>> left;
    for (auto& [link, tensor] : plan.transfers) {
      if (tensor.nbytes())
        left[link].emplace_back(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
    }
    while (!left.empty() && !is_aborted) {
      std::vector<pollfd> sockets;
      for (auto& [link, spans] : left) {
        int socket = socket_of(link);
        std::span<char>& bytes = spans.front();
        ssize_t moved = link.sends ? send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL)
                                   : recv(socket, bytes.data(), bytes.size(), 0);
        if (moved > 0) bytes = bytes.subspan(moved);
        if (bytes.empty()) spans.pop_front();
        if (moved == 0 || (moved < 0 && errno != EAGAIN)) {
          lost_a_peer = true;
        } else if (!spans.empty()) {
          sockets.push_back({socket, static_cast<short>(link.sends ? POLLOUT : POLLIN)});
        }
      }
      std::erase_if(left, [](auto& entry) { return entry.second.empty(); });
      if (!left.empty()) poll(sockets.data(), sockets.size(), 50);
    }
  }

  const std::string id_;
  std::mutex mutex_;
  std::map<Link, int> sockets_;
  Position latest_;
};

}  // namespace simulated
