// Built once for each kernel, with KERNEL_FILE and KERNEL_ENTRY defined.
#include KERNEL_FILE

extern "C" const char* launch(const void* words, unsigned blocks, unsigned threads, unsigned shared_bytes,
                              unsigned resident, unsigned seed) {
  machine::body = [words] { KERNEL_ENTRY(*static_cast<const Arguments*>(words)); };
  return machine::run(blocks, threads, shared_bytes, resident, seed);
}
