// Stands in for libcuda.so.1 where there is no driver. nvmath asks it for its version before compiling, and no more.
#include <cstring>

extern "C" int cuDriverGetVersion(int* version) {
    *version = 13000;
    return 0;
}

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
    *function = std::strcmp(name, "cuDriverGetVersion") ? nullptr : reinterpret_cast<void*>(cuDriverGetVersion);
    return 0;
}
