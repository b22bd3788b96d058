// Flattens Kineto's tree of events into rows.
#pragma once

#include "edge/session.h"

namespace torch::autograd::profiler {
struct ProfilerResult;
}

namespace torch_ext::edge {

Capture flatten(const torch::autograd::profiler::ProfilerResult& result, const Symbols& symbols,
                const Options& options);

}  // namespace torch_ext::edge
