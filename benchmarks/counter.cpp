// Tells callgrind which instructions to count. Outside it these do nothing.

#include <valgrind/callgrind.h>

extern "C" void counter_enable() {
  CALLGRIND_START_INSTRUMENTATION;
}

// Writes the count since the last to a file of its own.
extern "C" void counter_write() {
  CALLGRIND_DUMP_STATS;
}
