// Blocks below an inlined header of the standard library, for the tests of the unwinder.
#include <condition_variable>
#include <cstdio>
#include <mutex>

namespace data {
template <class T> struct Loader {
  __attribute__((noinline)) void load(T) {
    std::mutex mutex;
    std::condition_variable never;
    std::unique_lock<std::mutex> lock(mutex);
    never.wait(lock, [] { return false; });  // blocked
  }
};
}  // namespace data

int main() {
  std::puts("ready");
  std::fflush(stdout);
  data::Loader<int>().load(1);
}
