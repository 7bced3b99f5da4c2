// The kernels' thread pool. Each thread that calls the library leads a team of its own.
//
// The caller offers a loop's tasks and takes them too, and waits only for those that a helper has begun. So a helper
// that is asleep, or has lost its core, holds nobody up.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef _WIN32
#include <process.h>
#else
#include <unistd.h>
#endif

// Calls a function on so many threads, the caller's among them. It is OpenMP's `GOMP_parallel`.
using Lender = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);

class Team {
 public:
  static inline thread_local Team* current = nullptr;
  int64_t threads = 1;

  // Call `lead` with a `current` team of the caller's own helpers.
  template <class Lead>
  static void with_own(int64_t threads, const Lead& lead) {
    static thread_local struct Owner {
      std::shared_ptr<Team> team;
      int process = 0;
      ~Owner() {
        if (process == getpid()) team->resize(team, 1);
      }
    } owner;
    // A fork leaves the helpers behind, perhaps with the lock, so a child never touches its parent's team.
    if (const int process = getpid(); process != owner.process) {
      new (&owner.team) std::shared_ptr<Team>(std::make_shared<Team>());
      owner.process = process;
    }
    if (threads != owner.team->threads) owner.team->resize(owner.team, threads);
    current = owner.team.get();
    lead();
  }

  // The same with borrowed helpers. torch's threads spin for milliseconds after each of its operators, so they may as
  // well work here: beside them, other helpers would lack cores.
  template <class Lead>
  static void with_lent(Lender lender, int64_t threads, const Lead& lead) {
    Team team;
    team.threads = threads;
    current = &team;
    auto part = [&] {
      if (current != &team) return team.help(0);
      lead();
      team.dismiss();
    };
    lender([](void* erased) { (*(decltype(part)*)erased)(); }, &part, threads, 0);
    current = nullptr;
  }

  template <class Task>
  void run(int64_t count, const Task& task) {
    if (threads == 1 || count <= 1) {
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    job = {[](const void* erased, int64_t i) { (*(const Task*)erased)(i); }, &task, count};
    unfinished.store(count, std::memory_order_relaxed);
    unclaimed = count;
    if (sleepers) wake();
    work();
    wait([&] { return unfinished.load(std::memory_order_acquire) == 0; }, std::chrono::hours(24 * 365));
  }

 private:
  // A helper stays awake so long for the next loop, which spans Python's work between two kernels.
  static constexpr std::chrono::microseconds PATIENCE{500};

  struct {
    void (*call)(const void*, int64_t);
    const void* task;
    int64_t count;
  } job;
  std::atomic<int64_t> unclaimed{0};
  alignas(128) std::atomic<int64_t> unfinished{0};
  alignas(128) std::atomic<int64_t> sleepers{0}, generation{0};
  std::mutex mutex;
  std::condition_variable offered;

  // `job` is read only after a claim, and cannot change until that task is finished.
  void work() {
    for (int64_t left; (left = unclaimed.fetch_sub(1, std::memory_order_acquire)) > 0;) {
      job.call(job.task, job.count - left);
      unfinished.fetch_sub(1, std::memory_order_release);
    }
  }

  // Whether `ready` came true in time. After a moment it lets any other thread have the core, such as one of torch's.
  template <class Ready>
  static bool wait(const Ready& ready, std::chrono::microseconds patience) {
    for (const auto end = std::chrono::steady_clock::now() + patience; std::chrono::steady_clock::now() < end;) {
      for (int spin = 0; spin < 256; spin++) {
        if (ready()) return true;
#ifdef __aarch64__
        asm volatile("isb");
#else
        asm volatile("pause");
#endif
      }
      std::this_thread::yield();
    }
    return false;
  }

  void wake() {
    const std::lock_guard lock(mutex);
    offered.notify_all();
  }

  void help(int64_t own_generation) {
    const auto called = [&] { return unclaimed > 0 || generation != own_generation; };
    for (; generation == own_generation; work()) {
      if (wait(called, PATIENCE)) continue;
      std::unique_lock lock(mutex);
      sleepers++;
      // The wait with no limit would tie the library to a recent libstdc++.
      while (!offered.wait_for(lock, std::chrono::hours(1), called)) {
      }
      sleepers--;
    }
  }

  void dismiss() {
    generation++;
    if (sleepers) wake();
  }

  void resize(const std::shared_ptr<Team>& self, int64_t wanted) {
    dismiss();
    const int64_t next = generation;
    threads = wanted;
    try {
      for (int64_t i = 1; i < wanted; i++) std::thread([self, next] { self->help(next); }).detach();
    } catch (const std::system_error&) {  // The system allows no more threads. Those that there are take all tasks.
    }
  }
};

static inline int64_t thread_count() { return Team::current->threads; }

// Call `task(i)` for each `i` below `count`, on whichever thread is free.
template <class Task>
static void for_tasks(int64_t count, const Task& task) {
  Team::current->run(count, task);
}

// Call `task(first, end)` for one even share of that range for each thread.
template <class Task>
static void for_shares(int64_t count, const Task& task) {
  const int64_t shares = std::min(thread_count(), count);
  for_tasks(shares, [&](int64_t i) { task(count * i / shares, count * (i + 1) / shares); });
}

// Call `step(i)` for each `i` below `count`, where steps are alike and too small to hand out one by one.
template <class Step>
static void for_each(int64_t count, const Step& step) {
  for_shares(count, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) step(i);
  });
}
