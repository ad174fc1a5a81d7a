/* The stand-in's GPUs and streams. It picks the legal schedule that is worst for a careless caller.
 *
 * Work runs as late as it may, when the host or another stream waits for it, so a missing wait reads what is not there
 * yet. Memory is freed as early as it may, so a missing `hold` is a use after free.
 * It follows machine.c and settings.h. The caller makes one call at a time. */

#include <ctype.h>
#include <time.h>

#define MOST_QUEUED 1024
#define DEFAULT_FUEL (1 << 28)

/* CUresult. */
enum {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
    LAUNCH_FAILED = 719, NOT_SUPPORTED = 801, UNKNOWN = 999,
};

typedef struct {
    int status;
    char reason[600];
} Fault;

typedef struct Stream Stream;

typedef struct {
    int ordinal;
    Setting *settings;
    Machine *machine;
    u64 context; /* The handle of its primary context. */
    Stream *streams, *default_stream;
    Fault fault;
    u64 in_use, launches;
    /* For tests: what is alive, and what a careful caller avoids. */
    s64 live_streams, live_events, live_modules, green_contexts, overflow_bytes;
    s64 live_graphs, graph_launches, pageable_bytes, spinning_waits, context_waits;
    s64 work_nanoseconds; /* The CPU time of the GPU's own work, which a benchmark of the host leaves out. */
} Gpu;

/* A launch that is queued keeps its module's record, so that running after cuModuleUnload is a fault and not a crash. */
typedef struct {
    const Program *program;
    char *name, *entry, *ptx;
    u64 function;
    int references, unloaded;
} Module;

typedef struct {
    Stream *stream;
    u64 position;
} Point;

typedef struct Work {
    struct Work *next;
    enum { ALLOCATE, FREE, WAIT, FILL, TO_DEVICE, TO_HOST, LAUNCH } kind;
    u64 address, size, byte, blocks, threads, seed;
    void *host;
    Point awaited;
    Module *module;
    u64 parameters[];
} Work;

struct Stream {
    Gpu *gpu;
    Stream *next, **previous;
    u64 context, queued, finished, random;
    Work *first, *last;
    Fault fault;
    int priority, references, running;
};

static s64 setting(const Gpu *gpu, const char *name, s64 otherwise) {
    if (!gpu) return find_setting(settings, EVERY_GPU, name, otherwise);
    return find_setting(gpu->settings, gpu->ordinal, name, find_setting(settings, gpu->ordinal, name, otherwise));
}

/* Refusals, and other processes' use of memory, begin after a set number of launches. */
static int troubles_began(const Gpu *gpu) { return (gpu ? gpu->launches : 0) >= setting(gpu, "after", 0); }

static u64 free_bytes(const Gpu *gpu) {
    s64 left = setting(gpu, "memory", DEFAULT_MEMORY) - (troubles_began(gpu) ? setting(gpu, "taken", 0) : 0);
    return left > (s64)gpu->in_use ? left - gpu->in_use : 0;
}

static Stream *new_stream(Gpu *gpu, u64 context, int priority) {
    Stream *stream = malloc(sizeof(Stream));
    *stream = (Stream){
        .gpu = gpu, .next = gpu->streams, .previous = &gpu->streams, .context = context,
        .random = setting(gpu, "seed", 0), .priority = priority, .references = 1,
    };
    if (stream->next) stream->next->previous = &stream->next;
    return gpu->streams = stream;
}

static void release_stream(Stream *stream) {
    if (!stream || --stream->references) return;
    if ((*stream->previous = stream->next)) stream->next->previous = stream->previous;
    free(stream);
}

static void release_module(Module *module) {
    if (!module || --module->references) return;
    free(module->name), free(module->entry), free(module->ptx), free(module);
}

/* On a GPU a fault ends the whole context. With `sticky=0` it ends one stream, so that tests can share a process. */
static Fault *fault_of(Stream *stream) { return stream->gpu->fault.status ? &stream->gpu->fault : &stream->fault; }

static void set_fault(Stream *stream, const char *reason, const char *where) {
    if (!reason || fault_of(stream)->status) return;
    Fault *fault = setting(stream->gpu, "sticky", 1) ? &stream->gpu->fault : &stream->fault;
    fault->status = ILLEGAL_ADDRESS;
    snprintf(fault->reason, sizeof fault->reason, "%s, in %s", reason, where);
}

static void describe_launch(char *text, int size, const Module *module, int line) {
    int at = snprintf(text, size, line ? "kernel %.80s, at line %d of its PTX: " : "kernel %.80s", module->name, line);
    if (!line) return;
    const char *source = module->ptx;
    while (--line) source = strchr(source, '\n') + 1;
    for (; *source && *source != '\n' && at < size - 1; source++)
        if (!isspace(*source)) text[at++] = *source;
        else if (text[at - 1] != ' ') text[at++] = ' ';
    text[at] = 0;
}

static void launch(Stream *stream, Work *work) {
    Machine *m = stream->gpu->machine;
    Module *module = work->module;
    u64 fuel = setting(stream->gpu, "fuel", DEFAULT_FUEL);
    const char *reason = "the module was unloaded before its launch ran";
    if (!module->unloaded)
        reason = machine_launch(m, module->program, work->blocks, work->threads, work->parameters, work->seed, fuel);
    if (!reason) return;
    char where[280];
    describe_launch(where, sizeof where, module, module->unloaded ? 0 : m->line);
    set_fault(stream, reason, where);
}

static void run_to(Stream *stream, u64 position);

/* After a fault a stream still allocates, frees and waits, and skips the rest. */
static void perform(Stream *stream, Work *work) {
    Machine *m = stream->gpu->machine;
    if (work->kind > WAIT && fault_of(stream)->status) return;
    switch (work->kind) {
    case ALLOCATE:
        set_fault(stream, machine_commit(m, work->address), "an allocation");
        break;
    case FREE:
        stream->gpu->in_use -= slot_of(m, work->address)->size;
        machine_free(m, work->address);
        break;
    case WAIT:
        run_to(work->awaited.stream, work->awaited.position);
        if (!stream->fault.status) stream->fault = work->awaited.stream->fault;
        break;
    case FILL:
        set_fault(stream, machine_fill(m, work->address, work->byte, work->size), "a fill");
        break;
    case TO_DEVICE:
        set_fault(stream, machine_copy_to_device(m, work->address, work->host, work->size), "a copy to the device");
        break;
    case TO_HOST:
        set_fault(stream, machine_copy_to_host(m, work->host, work->address, work->size), "a copy to the host");
        break;
    case LAUNCH:
        launch(stream, work);
    }
}

static s64 thread_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void run_to(Stream *stream, u64 position) {
    if (stream->running) return; /* Another stream that this one waits for has asked for a point that is past. */
    stream->running = 1;
    for (Work *work; (work = stream->first) && (stream->finished < position || work->kind == FREE);) {
        stream->first = work->next;
        stream->finished++;
        s64 started = thread_nanoseconds();
        perform(stream, work);
        if (work->kind != WAIT) stream->gpu->work_nanoseconds += thread_nanoseconds() - started;
        release_stream(work->awaited.stream);
        release_module(work->module);
        free(work);
    }
    stream->running = 0;
}

static Work *new_work(Work work, u64 parameters) {
    Work *copy = malloc(sizeof(Work) + parameters * sizeof(u64));
    *copy = work;
    return copy;
}

static Work *copy_work(const Work *work) {
    u64 count = work->module ? work->module->program->parameters : 0;
    Work *copy = new_work(*work, count);
    copy->next = NULL;
    memcpy(copy->parameters, work->parameters, count * sizeof(u64));
    if (copy->module) copy->module->references++;
    return copy;
}

static int enqueue(Stream *stream, Work *work) {
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    run_to(stream, stream->queued > MOST_QUEUED ? stream->queued - MOST_QUEUED : 0);
    return SUCCESS;
}
