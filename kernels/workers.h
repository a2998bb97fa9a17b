// Threads that share the parts of one job, and sleep when there is none.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace edgevid {

// The caller works too, and waits only for parts that a thread has begun. So a job is never held up
// by a thread that is slow to wake, or that a fork left behind.
class Workers {
 public:
  explicit Workers(int threads) : threads_(threads) {}
  Workers(const Workers&) = delete;
  ~Workers() {
    std::lock_guard lock(shared_->mutex);
    shared_->closed = true;
    shared_->offered.notify_all();
  }

  // Calls part(0) to part(count - 1). While one caller has the threads, others work alone.
  void run(int count, bool together, const std::function<void(int)>& part) {
    std::unique_lock turn(turn_, std::defer_lock);
    if (!together || threads_ < 2 || count < 2 || !turn.try_lock()) {
      for (int i = 0; i < count; ++i) part(i);
      return;
    }
    for (; started_ < threads_; ++started_) std::thread([shared = shared_] { serve(*shared); }).detach();
    Shared& shared = *shared_;
    std::unique_lock lock(shared.mutex);
    shared.part = &part, shared.next = 0, shared.count = shared.unfinished = count;
    shared.offered.notify_all();
    take_parts(shared, lock);
    shared.finished.wait(lock, [&] { return !shared.unfinished; });
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable offered, finished;
    const std::function<void(int)>* part = nullptr;
    int next = 0, count = 0, unfinished = 0;
    bool closed = false;
  };

  static void take_parts(Shared& shared, std::unique_lock<std::mutex>& lock) {
    while (shared.next < shared.count) {
      const int index = shared.next++;
      lock.unlock();
      (*shared.part)(index);
      lock.lock();
      if (!--shared.unfinished) shared.finished.notify_one();
    }
  }

  static void serve(Shared& shared) {
    std::unique_lock lock(shared.mutex);
    for (take_parts(shared, lock); !shared.closed; take_parts(shared, lock)) shared.offered.wait(lock);
  }

  const int threads_;
  int started_ = 1;
  std::mutex turn_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace edgevid
