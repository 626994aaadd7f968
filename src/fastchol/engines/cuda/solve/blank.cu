// Fills the ticket counter and the mailbox of vectors.cu with ones. A thread owns 16 bytes.
#include "ptx/base.cuh"

struct Arguments {
  uint4* words;
  u64 count;
};

extern "C" __global__ void __launch_bounds__(256) blank_mailbox(const Arguments args) {
  const u64 index = blockIdx.x * 256ull + threadIdx.x;
  if (index < args.count) args.words[index] = make_uint4(~0u, ~0u, ~0u, ~0u);
}
