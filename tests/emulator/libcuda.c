// Stands for libcuda.so.1. It writes down what it is given, and refuses what the driver's documentation rules out.

#include <cuda.h>
#include <stdio.h>
#include <string.h>

#define NOTE(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), CUDA_SUCCESS)
#define NEEDS_CONTEXT if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT
#define DEVICE ((int)(contexts[depth - 1] - 100))

static __thread long contexts[8], depth;
static long nodes;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* made, CUdevice device) { return *made = (CUcontext)(100L + device), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return depth == 8 ? CUDA_ERROR_UNKNOWN : (contexts[depth++] = (long)context, CUDA_SUCCESS); }
CUresult cuCtxPopCurrent(CUcontext* context) { NEEDS_CONTEXT; return *context = (CUcontext)contexts[--depth], CUDA_SUCCESS; }

// A module's handle and its function's are its context's.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    NEEDS_CONTEXT;
    *module = (CUmodule)contexts[depth - 1];
    return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : NOTE("load on %d", DEVICE);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return *function = (CUfunction)module, strcmp(name, "advance") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { NEEDS_CONTEXT; return NOTE("unload %ld on %d", (long)module - 100, DEVICE); }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int block, size_t shared) {
    NEEDS_CONTEXT;
    return *blocks = 1024 / block, CUDA_SUCCESS;
}

static CUresult note_kernel(const char* what, CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block,
                            unsigned block_y, unsigned block_z, unsigned shared, long place, void** given, void** extra) {
    NEEDS_CONTEXT;
    if ((long)function != contexts[depth - 1]) return CUDA_ERROR_INVALID_HANDLE;
    if (z != 1 || block_y != 1 || block_z != 1 || shared || extra) return CUDA_ERROR_INVALID_VALUE;
    return NOTE("%s %ld on %d: %u x %u x %u with %#lx %d %d %d", what, place, DEVICE, x, y, block, *(long*)given[0],
                *(int*)given[1], *(int*)given[2], *(int*)given[3]);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                        unsigned shared, CUstream stream, void** given, void** extra) {
    return note_kernel("launch in stream", function, x, y, z, a, b, c, shared, (long)stream, given, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b,
                                   unsigned c, unsigned shared, CUstream stream, void** given) {
    return note_kernel("cooperate in stream", function, x, y, z, a, b, c, shared, (long)stream, given, NULL);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) { return nodes = 0, *graph = (CUgraph)7, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return NOTE("destroy graph %ld", (long)graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return NOTE("destroy executable %ld", (long)graph); }

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* p) {
    if (graph != (CUgraph)7 || count || p->kern || p->ctx) return CUDA_ERROR_INVALID_VALUE;
    *node = (CUgraphNode)++nodes;
    return note_kernel("node", p->func, p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX, p->blockDimY,
                       p->blockDimZ, p->sharedMemBytes, nodes, p->kernelParams, p->extra);
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID name, const CUkernelNodeAttrValue* value) {
    if (name != CU_KERNEL_NODE_ATTRIBUTE_COOPERATIVE || value->cooperative != 1) return CUDA_ERROR_INVALID_VALUE;
    return NOTE("node %ld cooperates", (long)node);
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edges,
                                size_t count) {
    for (size_t k = 0; k < count; ++k) {
        const int is_early = edges[k].type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
        if (edges[k].from_port != is_early * CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC || edges[k].to_port) return CUDA_ERROR_INVALID_VALUE;
        NOTE("node %ld %s %ld", (long)to[k], is_early ? "may start during" : "starts after", (long)from[k]);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long flags) {
    NEEDS_CONTEXT;
    return *made = (CUgraphExec)8, graph == (CUgraph)7 && flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    NEEDS_CONTEXT;
    return NOTE("replay %ld in stream %ld on %d", (long)graph, (long)stream, DEVICE);
}

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGetExportTable(const void** table, const CUuuid* name) { return unsupported(); }  // NVRTC asks for its cache

// The header turns each name into that of its latest version.
#define OFFER(name) if (strcmp(symbol, #name) == 0) *found = name;

CUresult cuGetProcAddress(const char* symbol, void** found, int version, cuuint64_t flags, CUdriverProcAddressQueryResult* status) {
    *found = unsupported;
    OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain)
    OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent) OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuModuleUnload)
    OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessor) OFFER(cuLaunchKernel) OFFER(cuLaunchCooperativeKernel)
    OFFER(cuGraphCreate) OFFER(cuGraphDestroy) OFFER(cuGraphExecDestroy) OFFER(cuGraphAddKernelNode)
    OFFER(cuGraphKernelNodeSetAttribute) OFFER(cuGraphAddDependencies) OFFER(cuGraphInstantiateWithFlags) OFFER(cuGraphLaunch)
    return CUDA_SUCCESS;
}
