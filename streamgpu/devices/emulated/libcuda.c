/* A stand-in for libcuda.so.1: the part of CUDA's driver API that streamgpu calls, over streams.c.
 *
 * It holds callers to the API's rules: a current context, live handles, an event in its stream's context, and machine
 * code that fits the card. Any thread may call it. Loading a module calls back into the process's Python. */

#include <pthread.h>

#define MOST_GPUS 4096
#define MULTIPROCESSORS 16
#define THREADS_PER_MULTIPROCESSOR 64 /* Few, so that a small test goes round a grid-stride loop more than once. */
#define GROUP_MULTIPROCESSORS 2
#define PER_THREAD_STREAM 2 /* This handle, and those below it, name a default stream. */
#define BLOCKING_SYNC 1
#define NON_BLOCKING 1

typedef struct {
    u64 context;
    Gpu *gpu;
    Point point;
    int flags;
} Event;

typedef struct Pinned {
    struct Pinned *next;
    u8 *bytes;
    u64 size;
} Pinned;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Gpu *gpus[MOST_GPUS];
static int gpu_count, initialised;
static Pinned *pinned;
static __thread u64 current;
static __thread Fault last_error;

/* Handles. A slot's generation is part of the handle, so one that was destroyed never names a later object. */

enum Kind { UNUSED_HANDLE, CONTEXT, POOL, STREAM, EVENT, MODULE, FUNCTION, DESCRIPTOR, GRAPH, EXECUTABLE };

static struct { void *object; u32 kind, generation, next_unused; } *handles;
static u32 handle_count = 1, handle_room, first_unused;

static u64 new_handle(enum Kind kind, void *object) {
    u32 slot = first_unused;
    if (slot) first_unused = handles[slot].next_unused;
    else {
        if (handle_count >= handle_room) handles = realloc(handles, (handle_room = 2 * handle_count) * sizeof *handles);
        handles[slot = handle_count++].generation = 0;
    }
    handles[slot].object = object, handles[slot].kind = kind;
    return (u64)++handles[slot].generation << 24 | slot;
}

static void *object_of(u64 handle, enum Kind kind) {
    u32 slot = handle & 0xFFFFFF;
    int live = slot && slot < handle_count && handles[slot].kind == kind && handles[slot].generation == handle >> 24;
    return live ? handles[slot].object : NULL;
}

static void end_handle(u64 handle) {
    u32 slot = handle & 0xFFFFFF;
    handles[slot].kind = UNUSED_HANDLE, handles[slot].next_unused = first_unused;
    first_unused = slot;
}

static Gpu *gpu_at(int ordinal) { return ordinal >= 0 && ordinal < gpu_count ? gpus[ordinal] : NULL; }

static Stream *stream_of(Gpu *gpu, u64 handle) {
    return handle <= PER_THREAD_STREAM ? gpu->default_stream : object_of(handle, STREAM);
}

/* What every call begins with. */

static int report(const Fault *fault) {
    if (fault->status) last_error = *fault;
    return fault->status;
}

/* Returns ABSENT if the call may go ahead. */
static int refusal(Gpu *gpu, const char *function) {
    int status = troubles_began(gpu) ? setting(gpu, function, ABSENT) : ABSENT;
    if (status <= 0) return status;
    last_error = (Fault){status, "refused by the stand-in"};
    if (gpu && (status == ILLEGAL_ADDRESS || status == LAUNCH_FAILED)) gpu->fault = last_error;
    return status;
}

static void unlock(int *held) { pthread_mutex_unlock(&lock); }

#define LOCK __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define NEED(condition, status) if (!(condition)) return status
#define MAY_REFUSE(gpu) for (int status = refusal(gpu, __func__); status != ABSENT;) return status
#define ON_DEVICE(ordinal) \
    LOCK; \
    NEED(initialised, NOT_INITIALIZED); \
    Gpu *gpu = gpu_at(ordinal); \
    NEED(gpu, INVALID_DEVICE); \
    MAY_REFUSE(gpu)
#define IN_CONTEXT \
    LOCK; \
    Gpu *gpu = object_of(current, CONTEXT); \
    NEED(gpu, INVALID_CONTEXT); \
    NEED(!gpu->fault.status, report(&gpu->fault)); \
    MAY_REFUSE(gpu)
#define ON_STREAM(handle) \
    IN_CONTEXT; \
    Stream *stream = stream_of(gpu, handle); \
    NEED(stream && stream->gpu == gpu, INVALID_HANDLE)
#define WITH(type, name, handle, kind) \
    type *name = object_of(handle, kind); \
    NEED(name, INVALID_HANDLE)

/* Devices and contexts. */

static int add_gpu(void) {
    Gpu *gpu = calloc(1, sizeof(Gpu));
    *gpu = (Gpu){.ordinal = gpu_count, .machine = machine_new(), .context = new_handle(CONTEXT, gpu)};
    gpu->default_stream = new_stream(gpu, gpu->context, 0);
    gpus[gpu_count] = gpu;
    return gpu_count++;
}

int cuInit(unsigned flags) {
    LOCK;
    NEED(!initialised, SUCCESS);
    MAY_REFUSE(NULL);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int count = setting(NULL, "gpus", 1), listed = visible && *visible && *visible != '-';
    for (const char *at = visible; at && *at; at++) listed += *at == ',';
    if (visible && listed < count) count = listed;
    NEED(count, NO_DEVICE);
    while (gpu_count < count) add_gpu();
    initialised = 1;
    return SUCCESS;
}

int cuDriverGetVersion(int *version) {
    LOCK;
    *version = setting(NULL, "driver", 13000);
    return SUCCESS;
}

/* Unlike NVIDIA's, it can say what went wrong and where: the text is that of the thread's last such error. */
int cuGetErrorString(int status, const char **text) {
    *text = status == last_error.status ? last_error.reason
          : status == OUT_OF_MEMORY     ? "out of memory"
          : status == NO_DEVICE         ? "no CUDA-capable device is detected"
                                        : "the call broke a rule of the driver API";
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    LOCK;
    NEED(initialised, NOT_INITIALIZED);
    *count = gpu_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    ON_DEVICE(ordinal);
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) {
    ON_DEVICE(device);
    snprintf(name, size, setting(gpu, "mig", 0) ? "An emulated GPU, MIG 1g" : "An emulated GPU");
    return SUCCESS;
}

int cuDeviceGetPCIBusId(char *bus, int size, int device) {
    ON_DEVICE(device);
    snprintf(bus, size, BUS_FORMAT, FIRST_BUS + device);
    return SUCCESS;
}

int cuDeviceTotalMem(u64 *bytes, int device) {
    ON_DEVICE(device);
    *bytes = setting(gpu, "memory", DEFAULT_MEMORY);
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MULTIPROCESSOR_COUNT = 16, MAX_THREADS = 39, MAJOR = 75, MINOR = 76, MEMORY_POOLS_SUPPORTED = 115 };
    ON_DEVICE(device);
    switch (attribute) {
    case MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; break;
    case MAX_THREADS: *value = THREADS_PER_MULTIPROCESSOR; break;
    case MAJOR: *value = setting(gpu, "sm", 90) / 10; break;
    case MINOR: *value = setting(gpu, "sm", 90) % 10; break;
    case MEMORY_POOLS_SUPPORTED: *value = setting(gpu, "pools", 1); break;
    default: return INVALID_VALUE;
    }
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(u64 *context, int device) {
    ON_DEVICE(device);
    *context = gpu->context;
    return SUCCESS;
}

int cuCtxGetCurrent(u64 *context) {
    *context = current;
    return SUCCESS;
}

int cuCtxSetCurrent(u64 context) {
    LOCK;
    NEED(!context || object_of(context, CONTEXT), INVALID_CONTEXT);
    current = context;
    return SUCCESS;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    gpu->context_waits++;
    for (Stream *stream = gpu->streams; stream; stream = stream->next) run_to(stream, stream->queued);
    return report(&gpu->fault);
}

/* Green contexts. One launch runs at a time, so a partition changes nothing of what happens. */

#define RESOURCE_SM 1

typedef struct {
    int type;
    u8 padding[92];
    unsigned count, least, alignment;
    u8 spare[36];
} Resource; /* CUdevResource. */

static Resource multiprocessors(unsigned count) {
    return (Resource){RESOURCE_SM, .count = count, .least = GROUP_MULTIPROCESSORS, .alignment = GROUP_MULTIPROCESSORS};
}

int cuDeviceGetDevResource(int device, Resource *resource, int type) {
    ON_DEVICE(device);
    NEED(type == RESOURCE_SM, INVALID_VALUE);
    *resource = multiprocessors(MULTIPROCESSORS);
    return SUCCESS;
}

int cuDevSmResourceSplitByCount(Resource *groups, unsigned *count, const Resource *whole, Resource *rest,
                                unsigned flags, unsigned least) {
    NEED(whole->type == RESOURCE_SM && least, INVALID_VALUE);
    unsigned size = (least + GROUP_MULTIPROCESSORS - 1) / GROUP_MULTIPROCESSORS * GROUP_MULTIPROCESSORS;
    if (!groups || *count > whole->count / size) *count = whole->count / size;
    for (unsigned at = 0; groups && at < *count; at++) groups[at] = multiprocessors(size);
    if (rest) *rest = multiprocessors(whole->count - *count * size);
    return SUCCESS;
}

int cuDevResourceGenerateDesc(u64 *descriptor, const Resource *resources, unsigned count) {
    LOCK;
    NEED(count, INVALID_VALUE);
    for (unsigned at = 0; at < count; at++) NEED(resources[at].type == RESOURCE_SM, INVALID_VALUE);
    *descriptor = new_handle(DESCRIPTOR, gpus);
    return SUCCESS;
}

int cuGreenCtxCreate(u64 *green, u64 descriptor, int device, unsigned flags) {
    ON_DEVICE(device);
    NEED(object_of(descriptor, DESCRIPTOR) && flags == 1, INVALID_VALUE);
    gpu->green_contexts++;
    *green = new_handle(CONTEXT, gpu);
    return SUCCESS;
}

int cuCtxFromGreenCtx(u64 *context, u64 green) {
    *context = green;
    return SUCCESS;
}

int cuGreenCtxStreamCreate(u64 *handle, u64 green, unsigned flags, int priority) {
    LOCK;
    WITH(Gpu, gpu, green, CONTEXT);
    MAY_REFUSE(gpu);
    NEED(flags == NON_BLOCKING, INVALID_VALUE);
    gpu->live_streams++;
    *handle = new_handle(STREAM, new_stream(gpu, green, priority));
    return SUCCESS;
}

/* Streams and events. */

int cuStreamCreateWithPriority(u64 *handle, unsigned flags, int priority) {
    IN_CONTEXT;
    NEED(flags == NON_BLOCKING, NOT_SUPPORTED);
    gpu->live_streams++;
    *handle = new_handle(STREAM, new_stream(gpu, current, priority));
    return SUCCESS;
}

int cuStreamGetPriority(u64 handle, int *priority) {
    ON_STREAM(handle);
    *priority = stream->priority;
    return SUCCESS;
}

int cuStreamDestroy(u64 handle) {
    ON_STREAM(handle);
    NEED(handle > PER_THREAD_STREAM, INVALID_HANDLE);
    run_to(stream, stream->queued);
    gpu->live_streams--;
    end_handle(handle);
    release_stream(stream);
    return SUCCESS;
}

int cuStreamWaitEvent(u64 handle, u64 event_handle, unsigned flags) {
    ON_STREAM(handle);
    WITH(Event, event, event_handle, EVENT);
    NEED(event->point.stream, SUCCESS);
    event->point.stream->references++;
    return enqueue(stream, new_work((Work){.kind = WAIT, .awaited = event->point}, 0));
}

int cuEventCreate(u64 *handle, unsigned flags) {
    IN_CONTEXT;
    Event *event = malloc(sizeof(Event));
    *event = (Event){.context = current, .gpu = gpu, .flags = flags};
    gpu->live_events++;
    *handle = new_handle(EVENT, event);
    return SUCCESS;
}

int cuEventRecord(u64 handle, u64 stream_handle) {
    ON_STREAM(stream_handle);
    WITH(Event, event, handle, EVENT);
    NEED(event->context == stream->context, INVALID_HANDLE);
    NEED(stream->context == gpu->context || setting(gpu, "green_events", 1), NOT_SUPPORTED);
    stream->references++;
    release_stream(event->point.stream);
    event->point = (Point){stream, stream->queued};
    return SUCCESS;
}

int cuEventQuery(u64 handle) {
    IN_CONTEXT;
    WITH(Event, event, handle, EVENT);
    return event->point.stream && event->point.stream->finished < event->point.position ? NOT_READY : SUCCESS;
}

int cuEventSynchronize(u64 handle) {
    IN_CONTEXT;
    WITH(Event, event, handle, EVENT);
    NEED(event->point.stream, SUCCESS);
    gpu->spinning_waits += !(event->flags & BLOCKING_SYNC);
    run_to(event->point.stream, event->point.position);
    return report(fault_of(event->point.stream));
}

int cuEventDestroy(u64 handle) {
    IN_CONTEXT;
    WITH(Event, event, handle, EVENT);
    event->gpu->live_events--;
    end_handle(handle);
    release_stream(event->point.stream);
    free(event);
    return SUCCESS;
}

/* Memory. */

int cuMemGetInfo(u64 *available, u64 *total) {
    IN_CONTEXT;
    *available = free_bytes(gpu), *total = setting(gpu, "memory", DEFAULT_MEMORY);
    return SUCCESS;
}

int cuMemPoolCreate(u64 *pool, const int *properties) {
    enum { PINNED = 1, NOT_EXPORTED = 0, ON_A_DEVICE = 1 };
    NEED(properties[0] == PINNED && properties[1] == NOT_EXPORTED && properties[2] == ON_A_DEVICE, INVALID_VALUE);
    ON_DEVICE(properties[3]);
    NEED(setting(gpu, "pools", 1), NOT_SUPPORTED);
    *pool = new_handle(POOL, gpu);
    return SUCCESS;
}

enum { RELEASE_THRESHOLD = 4, RESERVED_MEM_CURRENT = 5, USED_MEM_CURRENT = 7 };

int cuMemPoolSetAttribute(u64 pool, int attribute, const u64 *value) {
    LOCK;
    WITH(Gpu, gpu, pool, POOL);
    return attribute == RELEASE_THRESHOLD ? SUCCESS : INVALID_VALUE;
}

int cuMemPoolGetAttribute(u64 pool, int attribute, u64 *value) {
    LOCK;
    WITH(Gpu, gpu, pool, POOL);
    NEED(attribute == RESERVED_MEM_CURRENT || attribute == USED_MEM_CURRENT, INVALID_VALUE);
    *value = gpu->in_use;
    return SUCCESS;
}

int cuMemAllocFromPoolAsync(u64 *address, u64 size, u64 pool, u64 handle) {
    ON_STREAM(handle);
    NEED(size && object_of(pool, POOL) == gpu, INVALID_VALUE);
    if (size > free_bytes(gpu)) run_to(stream, stream->queued); /* As a GPU would, use what it is about to free. */
    NEED(size <= free_bytes(gpu) && size <= DEFAULT_MEMORY, OUT_OF_MEMORY);
    NEED(*address = machine_promise(gpu->machine, size), OUT_OF_MEMORY);
    gpu->in_use += size;
    return enqueue(stream, new_work((Work){.kind = ALLOCATE, .address = *address}, 0));
}

int cuMemFreeAsync(u64 address, u64 handle) {
    ON_STREAM(handle);
    NEED(slot_of(gpu->machine, address)->state != UNUSED, INVALID_VALUE);
    return enqueue(stream, new_work((Work){.kind = FREE, .address = address}, 0));
}

/* Mapped host memory lies in the machine, so that kernels' accesses to it are checked. Only they may use it. */
static int allocate_mapped(Gpu *gpu, u64 *address, u64 size) {
    NEED(size, INVALID_VALUE);
    NEED(size <= DEFAULT_MEMORY && (*address = machine_promise(gpu->machine, size)), OUT_OF_MEMORY);
    NEED(!machine_commit(gpu->machine, *address), OUT_OF_MEMORY);
    gpu->overflow_bytes += size;
    return SUCCESS;
}

static int free_mapped(Gpu *gpu, u64 address) {
    NEED(slot_of(gpu->machine, address)->state == LIVE, INVALID_VALUE);
    gpu->overflow_bytes -= slot_of(gpu->machine, address)->size;
    machine_free(gpu->machine, address);
    return SUCCESS;
}

int cuMemHostAlloc(void **host, u64 size, unsigned flags) {
    IN_CONTEXT;
    if (flags & 2 /* CU_MEMHOSTALLOC_DEVICEMAP */) return allocate_mapped(gpu, (u64 *)host, size);
    NEED(!posix_memalign(host, 4096, size), OUT_OF_MEMORY);
    Pinned *block = malloc(sizeof(Pinned));
    *block = (Pinned){pinned, memset(*host, POISON, size), size};
    pinned = block;
    return SUCCESS;
}

int cuMemFreeHost(void *host) {
    IN_CONTEXT;
    Pinned **link = &pinned;
    while (*link && (*link)->bytes != host) link = &(*link)->next;
    Pinned *block = *link;
    if (!block) return free_mapped(gpu, (u64)host);
    *link = block->next;
    free(block->bytes), free(block);
    return SUCCESS;
}

static int copy(Stream *stream, int kind, u64 address, void *host, u64 size) {
    Pinned *block = pinned;
    while (block && (u64)((u8 *)host - block->bytes) >= block->size) block = block->next;
    if (!block) stream->gpu->pageable_bytes += size;
    return enqueue(stream, new_work((Work){.kind = kind, .address = address, .host = host, .size = size}, 0));
}

int cuMemcpyHtoDAsync(u64 address, void *host, u64 size, u64 handle) {
    ON_STREAM(handle);
    return copy(stream, TO_DEVICE, address, host, size);
}

int cuMemcpyDtoHAsync(void *host, u64 address, u64 size, u64 handle) {
    ON_STREAM(handle);
    return copy(stream, TO_HOST, address, host, size);
}

int cuMemsetD8Async(u64 address, u8 byte, u64 size, u64 handle) {
    ON_STREAM(handle);
    return enqueue(stream, new_work((Work){.kind = FILL, .address = address, .byte = byte, .size = size}, 0));
}

/* Modules and launches. */

#define PYTHON __attribute__((weak)) extern /* Weak, so that a process with no Python can still count the GPUs. */
PYTHON int PyGILState_Ensure(void), PyArg_ParseTuple(void *, const char *, ...);
PYTHON void PyGILState_Release(int), Py_DecRef(void *), PyErr_WriteUnraisable(void *);
PYTHON void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *, ...);

/* Without the lock, which a thread that has the GIL may be waiting for. */
static int translate(Module *module, const void *image, int sm, int driver) {
    NEED(PyGILState_Ensure, NOT_SUPPORTED);
    int state = PyGILState_Ensure(), status = UNKNOWN;
    const char *name, *entry, *text;
    void *loader = PyImport_ImportModule("streamgpu.devices.emulated.modules");
    void *result = loader ? PyObject_CallMethod(loader, "load", "Kii", image, sm, driver) : NULL;
    if (!result || !PyArg_ParseTuple(result, "iKsss", &status, &module->program, &name, &entry, &text))
        PyErr_WriteUnraisable(NULL);
    else if (status)
        snprintf(last_error.reason, sizeof last_error.reason, "%s", text), last_error.status = status;
    else
        module->name = strdup(name), module->entry = strdup(entry), module->ptx = strdup(text);
    Py_DecRef(result), Py_DecRef(loader);
    PyGILState_Release(state);
    return status;
}

int cuModuleLoadData(u64 *handle, const void *image) {
    IN_CONTEXT;
    Module loaded = {.references = 1};
    int sm = setting(gpu, "sm", 90), driver = setting(NULL, "driver", 13000);
    pthread_mutex_unlock(&lock);
    int status = translate(&loaded, image, sm, driver);
    pthread_mutex_lock(&lock);
    NEED(!status, status);
    Module *module = memcpy(malloc(sizeof loaded), &loaded, sizeof loaded);
    module->function = new_handle(FUNCTION, module);
    gpu->live_modules++;
    *handle = new_handle(MODULE, module);
    return SUCCESS;
}

int cuModuleGetFunction(u64 *function, u64 handle, const char *name) {
    IN_CONTEXT;
    WITH(Module, module, handle, MODULE);
    NEED(!strcmp(name, module->entry), NOT_FOUND);
    *function = module->function;
    return SUCCESS;
}

int cuModuleUnload(u64 handle) {
    IN_CONTEXT;
    WITH(Module, module, handle, MODULE);
    gpu->live_modules--;
    module->unloaded = 1;
    end_handle(module->function), end_handle(handle);
    release_module(module);
    return SUCCESS;
}

typedef struct {
    u64 function;
    unsigned blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes;
    u64 **parameters;
    void **extra;
} Launch; /* How CUDA_KERNEL_NODE_PARAMS begins. */

static int describe(const Launch *given, Work **work) {
    WITH(Module, module, given->function, FUNCTION);
    NEED(given->blocks && given->threads && given->threads <= 1024, INVALID_VALUE);
    NEED(given->grid_y == 1 && given->grid_z == 1 && given->block_y == 1 && given->block_z == 1, NOT_SUPPORTED);
    NEED(!given->shared_bytes && !given->extra, NOT_SUPPORTED);
    u64 count = module->program->parameters;
    *work = new_work((Work){.kind = LAUNCH, .module = module, .blocks = given->blocks, .threads = given->threads}, count);
    for (u64 at = 0; at < count; at++) (*work)->parameters[at] = *given->parameters[at];
    module->references++;
    return SUCCESS;
}

static int enqueue_launch(Stream *stream, Work *work) {
    work->seed = stream->random = (stream->random + 1) * 0x9E3779B97F4A7C15ull;
    stream->gpu->launches++;
    return enqueue(stream, work);
}

int cuLaunchKernel(u64 function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, u64 handle, u64 **parameters, void **extra) {
    ON_STREAM(handle);
    Launch given = {function, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, parameters, extra};
    Work *work;
    int status = describe(&given, &work);
    return status ? status : enqueue_launch(stream, work);
}

/* Graphs. Each node must depend on the one before it and on no other, so a graph is a list of work. */

typedef struct {
    Gpu *gpu;
    Work *first, *last;
} Graph;

typedef struct {
    u64 x, y, z, level;
    int type;
    void *host;
    u64 address, array, reserved, pitch, height;
} CopyEnd;

typedef struct {
    CopyEnd source, target;
    u64 width, height, depth;
} Copy; /* CUDA_MEMCPY3D. */

static u64 new_graph(Gpu *gpu, enum Kind kind) {
    Graph *graph = calloc(1, sizeof(Graph));
    graph->gpu = gpu, gpu->live_graphs++;
    return new_handle(kind, graph);
}

static Work *append(Graph *graph, Work *work) {
    return graph->last = *(graph->first ? &graph->last->next : &graph->first) = work;
}

static int destroy_graph(u64 handle, enum Kind kind) {
    WITH(Graph, graph, handle, kind);
    for (Work *work; (work = graph->first); free(work)) graph->first = work->next, release_module(work->module);
    graph->gpu->live_graphs--;
    end_handle(handle);
    free(graph);
    return SUCCESS;
}

#define AFTER_LAST_NODE(handle, before, count) \
    IN_CONTEXT; \
    WITH(Graph, graph, handle, GRAPH); \
    NEED(graph->gpu == gpu, INVALID_VALUE); \
    NEED(graph->last ? count == 1 && *before == graph->last : !count, NOT_SUPPORTED)

int cuGraphCreate(u64 *handle, unsigned flags) {
    IN_CONTEXT;
    NEED(!flags, INVALID_VALUE);
    *handle = new_graph(gpu, GRAPH);
    return SUCCESS;
}

int cuGraphAddKernelNode(Work **node, u64 handle, Work **before, u64 count, const Launch *given) {
    AFTER_LAST_NODE(handle, before, count);
    int status = describe(given, node);
    if (!status) append(graph, *node);
    return status;
}

int cuGraphAddMemcpyNode(Work **node, u64 handle, Work **before, u64 count, const Copy *given, u64 context) {
    enum { HOST = 1, DEVICE = 2, UNIFIED = 4 };
    AFTER_LAST_NODE(handle, before, count);
    NEED(object_of(context, CONTEXT) == gpu, INVALID_CONTEXT);
    NEED(given->width && given->height == 1 && given->depth == 1, NOT_SUPPORTED);
    int to_host = given->target.type == HOST;
    const CopyEnd *host = to_host ? &given->target : &given->source, *device = to_host ? &given->source : &given->target;
    NEED(host->type == HOST && (device->type == DEVICE || device->type == UNIFIED), NOT_SUPPORTED);
    NEED(!(host->x | host->y | host->z | device->x | device->y | device->z), NOT_SUPPORTED);
    Work work = {.kind = to_host ? TO_HOST : TO_DEVICE, .address = device->address, .host = host->host};
    work.size = given->width;
    *node = append(graph, new_work(work, 0));
    return SUCCESS;
}

int cuGraphInstantiateWithFlags(u64 *executable, u64 handle, u64 flags) {
    IN_CONTEXT;
    WITH(Graph, graph, handle, GRAPH);
    NEED(!flags, NOT_SUPPORTED);
    Graph *twin = object_of(*executable = new_graph(gpu, EXECUTABLE), EXECUTABLE);
    for (Work *work = graph->first; work; work = work->next) append(twin, copy_work(work));
    return SUCCESS;
}

int cuGraphLaunch(u64 executable, u64 handle) {
    ON_STREAM(handle);
    WITH(Graph, graph, executable, EXECUTABLE);
    NEED(graph->gpu == gpu, INVALID_VALUE);
    gpu->graph_launches++;
    for (Work *work = graph->first; work; work = work->next)
        if (work->kind == LAUNCH) enqueue_launch(stream, copy_work(work));
        else copy(stream, work->kind, work->address, work->host, work->size);
    return SUCCESS;
}

int cuGraphDestroy(u64 handle) {
    IN_CONTEXT;
    return destroy_graph(handle, GRAPH);
}

int cuGraphExecDestroy(u64 handle) {
    IN_CONTEXT;
    return destroy_graph(handle, EXECUTABLE);
}

/* How cuda.bindings finds each function. */

#define FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) \
    X(cuDeviceGetPCIBusId) X(cuDeviceTotalMem) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) \
    X(cuCtxSetCurrent) X(cuCtxSynchronize) X(cuDeviceGetDevResource) X(cuDevSmResourceSplitByCount) \
    X(cuDevResourceGenerateDesc) X(cuGreenCtxCreate) X(cuCtxFromGreenCtx) X(cuGreenCtxStreamCreate) \
    X(cuStreamCreateWithPriority) X(cuStreamGetPriority) X(cuStreamDestroy) X(cuStreamWaitEvent) X(cuEventCreate) \
    X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) X(cuEventDestroy) X(cuMemGetInfo) X(cuMemPoolCreate) \
    X(cuMemPoolSetAttribute) X(cuMemPoolGetAttribute) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) \
    X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) \
    X(cuMemsetD8Async) X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) X(cuLaunchKernel) \
    X(cuGraphCreate) X(cuGraphAddKernelNode) X(cuGraphAddMemcpyNode) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) \
    X(cuGraphDestroy) X(cuGraphExecDestroy)

int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *missing) {
    *function = NULL;
#define OFFER(known) if (!strcmp(name, #known)) *function = known;
    FUNCTIONS(OFFER)
    if (version > setting(NULL, "driver", 13000)) *function = NULL;
    if (missing) *missing = !*function;
    return SUCCESS;
}

/* What NVIDIA's library does not have: the controls for the emulated device and for tests. */

/* Makes this copy of the library ignore the environment, and start with no GPU. */
void stand_in_detach(void) {
    LOCK;
    settings = NULL, initialised = 1;
}

/* Returns the new GPU's ordinal, or -1 if there are too many. */
int stand_in_add_gpu(void) {
    LOCK;
    return gpu_count < MOST_GPUS ? add_gpu() : -1;
}

int stand_in_set(int ordinal, const char *text) {
    ON_DEVICE(ordinal);
    add_settings(&gpu->settings, text);
    return SUCCESS;
}

/* Returns -1 for an unknown GPU or name. */
s64 stand_in_count(int ordinal, const char *name) {
    LOCK;
    Gpu *gpu = gpu_at(ordinal);
#define COUNT(field) if (gpu && !strcmp(name, #field)) return gpu->field;
    COUNT(launches) COUNT(live_streams) COUNT(live_events) COUNT(live_modules) COUNT(green_contexts)
    COUNT(overflow_bytes) COUNT(pageable_bytes) COUNT(spinning_waits) COUNT(context_waits)
    COUNT(live_graphs) COUNT(graph_launches) COUNT(work_nanoseconds)
    return -1;
}
