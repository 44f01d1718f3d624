// Records how kernels would divide their work between more threads than the machine has.
//
// While it is on, Team runs every task on the calling thread and times it. A benchmark can then
// replay the schedule. Only one call may run at a time.
#pragma once

#include <vector>

#include "jaxlib_ext/cpu/runtime/parallel.h"

namespace jax_ext {

struct RecordedRun {
  int workers;
  int64_t phases;
  std::vector<double> seconds;               // For each phase's tasks in turn.
  std::vector<Prerequisites> prerequisites;  // Of each task, for Team::RunInOrder.
  int64_t groups = 1;                        // For Team::RunInGroups.
};

struct Recording {
  int64_t bytes = 0;  // Of the calls' operands and results.
  std::vector<RecordedRun> runs;
};

void StartRecording();
Recording StopRecording();
// Null unless one has been started.
Recording* CurrentRecording();

}  // namespace jax_ext
