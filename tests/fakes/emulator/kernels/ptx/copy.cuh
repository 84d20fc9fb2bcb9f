// Copies into shared memory, and mbarriers.
#pragma once

#include <cstring>

#include "cuda_language.h"

namespace keel::ptx {

struct Barrier {
  std::uint16_t arrivals;
  std::uint16_t pending;
  std::uint32_t parity;  // Of the phase that is under way.
};

inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - emulator::shared_origin();
}

inline void named_sync(int barrier, int threads) { emulator::barrier(barrier, threads, false); }

inline void barrier_init(std::uint32_t barrier, std::uint16_t arrivals) {
  *emulator::shared_at<Barrier>(barrier) = {arrivals, arrivals, 0};
}

inline void barrier_arrive(std::uint32_t barrier) {
  Barrier& state = *emulator::shared_at<Barrier>(barrier);
  if (--state.pending == 0) state = {state.arrivals, state.arrivals, state.parity ^ 1U};
}

inline bool barrier_passed(std::uint32_t barrier, std::uint32_t parity) {
  return emulator::shared_at<Barrier>(barrier)->parity != parity;
}

inline bool barrier_passed_soon(std::uint32_t barrier, std::uint32_t parity) {
  emulator::wait_until([&] { return barrier_passed(barrier, parity); });
  return true;
}

inline void copy_16_bytes_if(bool wanted, std::uint32_t destination, const void* source) {
  if (wanted) std::memcpy(emulator::shared_at(destination), source, 16);
}

inline void copy_bulk(std::uint32_t destination, const void* source, std::uint32_t bytes, std::uint32_t /*barrier*/) {
  std::memcpy(emulator::shared_at(destination), source, bytes);
}

inline bool elected() { return __ballot_sync(~0U, true) != 0 && emulator::lane() == 0; }
inline void barrier_arrive_after_copies(std::uint32_t barrier) { barrier_arrive(barrier); }
inline void barrier_arrive_expecting(std::uint32_t barrier, std::uint32_t /*bytes*/) { barrier_arrive(barrier); }
inline void prefetch_to_l1(const void* /*pointer*/) {}
inline void prefetch_to_l2(const void* /*pointer*/) {}
inline void fence_async_proxy() {}

}  // namespace keel::ptx
