// What a line of someone else's log says about the GPU.
#pragma once

#include <string>
#include <string_view>

namespace keel::safety {

struct Sign {
  // "lost", "fatal", "aimdo", "exception", "prompt", "end", "model", "sampling", or empty for any other line.
  std::string kind;
  int code = 0;         // The CUDA error, for "fatal".
  bool raised = false;  // As an exception. aimdo also logs errors that it goes on to survive.
};

Sign read_sign(std::string_view line);

// "CUDA error 700 (an illegal memory access)". Keel quotes errors only this way, which `read_sign` does not take for
// a new one when the quotation comes back through the host's log.
std::string name_error(int code);

}  // namespace keel::safety
