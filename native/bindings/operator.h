// The attention operator, torch.ops.keel.run, registered through LibTorch's stable ABI.
#pragma once

#include <filesystem>
#include <string>

namespace keel {

// The operator returns 0, a CUresult, or this for any other failure. It never throws into torch.
constexpr int kOperatorFailed = -1;

// Takes the torch_cpu library that is already loaded. Throws std::runtime_error if it lacks the stable ABI.
void register_operator(const std::filesystem::path& library);

// Why the operator last failed on this thread.
const std::string& operator_error();

}  // namespace keel
