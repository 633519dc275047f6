/* The CUDA driver, loaded when the program chooses to, with the types of NVIDIA's header. */

#include <cuda.h>
#include <dlfcn.h>

static void *driver;

#define TEXT(name) #name
/* The header turns some names into those of their later versions. */
#define CUDA(function, ...) CHECK(((__typeof__(function) *)dlsym(driver, TEXT(function)))(__VA_ARGS__) == CUDA_SUCCESS)

static inline void start_cuda(void)
{
    CUcontext context;
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL);
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxPushCurrent, context);
}

static inline void copy(void *to, const void *from, size_t length)
{
    CUDA(cuMemcpy, (CUdeviceptr)to, (CUdeviceptr)from, length);
    CUDA(cuStreamSynchronize, NULL);
}

static inline void write_pattern(void *buffer, int seed, size_t length)
{
    unsigned char *bytes = pattern(seed, length);
    copy(buffer, bytes, length);
    free(bytes);
}

/* New device memory that holds a pattern. */
static inline char *upload(int seed, size_t length)
{
    CUdeviceptr address;
    CUDA(cuMemAlloc, &address, length);
    write_pattern((void *)address, seed, length);
    return (char *)address;
}

static inline int holds_pattern(const void *buffer, int seed, size_t length)
{
    void *bytes = malloc(length);
    copy(bytes, buffer, length);
    int has = has_pattern(bytes, seed, length);
    free(bytes);
    return has;
}

static inline void release(void *buffer) { CUDA(cuMemFree, (CUdeviceptr)buffer); }
