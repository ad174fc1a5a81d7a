/* The emulated GPU: its memory, the checks on every access, and the scheduler of a launch's threads.
 * Launches whose threads cooperate are in cooperation.c, and the counting of sectors is in sectors.c.
 * The caller makes one call at a time. A call that fails returns its reason, and otherwise NULL. */

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A global index is a slot, and above it a generation that tells a stale address from the slot's next block. */
#define SLOT_BITS 18
#define SLOTS (1u << SLOT_BITS)
#define GENERATIONS (1u << (SPACE_SHIFT - INDEX_SHIFT - SLOT_BITS))
#define RUNNING_THREADS 64

/* Each byte has a mark: the launch that last touched it, the kinds of access, and by which thread. */
#define THREAD_BITS 13
#define SEVERAL_THREADS ((1u << THREAD_BITS) - 1)
#define EPOCH_SHIFT (THREAD_BITS + 4)
#define EPOCHS (1u << (32 - EPOCH_SHIFT))

enum { UNUSED, PROMISED, LIVE };

typedef struct {
    u8 *bytes;
    u32 *marks;
    u64 size, last_launch;
    u32 state, generation, epoch;
    struct History *history;
} Block;

typedef struct { u64 *keys, room, count; } KeySet;

typedef struct {
    Block blocks[SLOTS];
    u32 next_slot;
    u64 launches, random;
    const Program *program;
    int line, counting;
    jmp_buf on_fault;
    char reason[300];
    KeySet sectors;
    struct Grid *grid;
    Register *spare_registers;
    u64 spare_register_count;
} Machine;

typedef struct {
    Thread thread;
    Machine *machine;
    u32 id;
} Running;

static void count_access(Running *self, u64 address, int kind);
static void check_order(Running *self, Block *block, u64 address, u64 size, int kind);
static void *shared_access(Running *self, u64 address, int size, int kind);
static void run_blocks(Machine *m, u32 blocks, u32 block_threads, const u64 *parameters, s64 fuel);
static void free_grid(Machine *m);

static _Noreturn void fault(Machine *m, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(m->reason, sizeof m->reason, format, arguments);
    va_end(arguments);
    longjmp(m->on_fault, 1);
}

static void *zeroed(Machine *m, u64 count, u64 size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fault(m, "the host is out of memory");
    return memory;
}

static u64 index_of(u64 address) { return address >> INDEX_SHIFT & ((1u << (SPACE_SHIFT - INDEX_SHIFT)) - 1); }
static s64 offset_of(u64 address) { return (s64)(u32)address - (s64)FIRST_OFFSET; }
static Block *slot_of(Machine *m, u64 address) { return &m->blocks[index_of(address) % SLOTS]; }
static u64 whole_words(u64 size) { return (size + 7) & ~7ull; }

static inline Block *live_block(Machine *m, u64 address) {
    Block *block = slot_of(m, address);
    u32 generation = index_of(address) >> SLOT_BITS;
    if (address >> SPACE_SHIFT != GLOBAL || !generation || !block->generation)
        fault(m, "illegal address: %#llx is not device memory", address);
    if (block->state == UNUSED || generation != block->generation) fault(m, "use after free at %#llx", address);
    if (block->state == PROMISED)
        fault(m, "missing wait: the stream that allocates %#llx has not got that far", address);
    return block;
}

static inline void check_bounds(Machine *m, s64 offset, u64 size, u64 limit, const char *space) {
    if (offset < 0 || offset + size > limit)
        fault(m, "out of bounds: %llu bytes at offset %lld of %llu bytes of %s memory", size, offset, limit, space);
}

/* Two threads race on a byte unless both only read it, or both use atomics. No schedule hides that from the marks. */
static inline void check_race(Running *self, Block *block, u64 offset, u64 size, u32 kind) {
    static const u8 conflicts[] = {
        [READ] = WRITE | ATOMIC_WRITE,
        [WRITE] = READ | WRITE | ATOMIC_READ | ATOMIC_WRITE,
        [ATOMIC_READ] = WRITE,
        [ATOMIC_WRITE] = READ | WRITE,
    };
    Machine *m = self->machine;
    if (block->last_launch != m->launches) {
        block->last_launch = m->launches;
        if (!block->marks || ++block->epoch == EPOCHS) {
            free(block->marks);
            block->epoch = 1;
            if (!(block->marks = calloc(block->size, sizeof(u32)))) fault(m, "the host is out of memory");
        }
    }
    for (u32 *mark = block->marks + offset; size--; mark++) {
        u32 thread = *mark & SEVERAL_THREADS;
        if (*mark >> EPOCH_SHIFT != block->epoch) *mark = block->epoch << EPOCH_SHIFT | self->id;
        else if (thread != self->id) {
            if (*mark >> THREAD_BITS & conflicts[kind])
                fault(m, "data race: thread %u %s offset %llu of a buffer of %llu bytes, which another thread %s",
                      self->id, kind & (READ | ATOMIC_READ) ? "reads" : "writes", (u64)(mark - block->marks),
                      block->size, *mark >> THREAD_BITS & (WRITE | ATOMIC_WRITE) ? "writes" : "reads");
            *mark |= SEVERAL_THREADS;
        }
        *mark |= kind << THREAD_BITS;
    }
}

static void *checked_access(Thread *thread, u64 address, int size, int flags, int spaces, int line) {
    Running *self = (Running *)thread;
    int kind = flags & ~UPDATE;
    Machine *m = self->machine;
    u64 space = address >> SPACE_SHIFT, index = index_of(address);
    s64 offset = offset_of(address);
    m->line = line;
    if (address & (size - 1)) fault(m, "misaligned address: %d bytes at %#llx", size, address);
    if (space == LOCAL && spaces & LOCAL && index < m->program->local_count) {
        const Local *local = &m->program->locals[index];
        if (kind == ATOMIC_WRITE) fault(m, "illegal address: an atomic on local memory");
        check_bounds(m, offset, size, local->size, "local");
        return (u8 *)(thread->registers + local->first_register) + offset;
    }
    if (space == TABLE && spaces & TABLE && index < m->program->table_count) {
        const Table *table = &m->program->tables[index];
        if (kind & (WRITE | ATOMIC_WRITE)) fault(m, "illegal address: a write to a constant table");
        check_bounds(m, offset, size, table->size, "constant");
        return (u8 *)table->bytes + offset;
    }
    if (space == SHARED && spaces & SHARED && m->grid) return shared_access(self, address, size, kind);
    if (!(spaces & GLOBAL)) fault(m, "illegal address: %#llx is not in the instruction's space", address);
    Block *block = live_block(m, address);
    /* load8 reads the whole aligned word that holds a buffer's last bytes. A GPU's allocations have that slack. */
    if (kind == READ && size == 8 && offset >= 0 && (u64)offset < block->size && block->size - offset < 8)
        size = block->size - offset;
    check_bounds(m, offset, size, block->size, "device");
    if (m->grid) check_order(self, block, address, size, kind);
    else check_race(self, block, offset, size, kind);
    if (m->counting) count_access(self, address, flags);
    return block->bytes + offset;
}

static void fail(Thread *thread, const char *reason, int line) {
    Machine *m = ((Running *)thread)->machine;
    m->line = line;
    fault(m, "%s", reason);
}

static void set_rounding(int mode) {
    static const int modes[] = {
        [TO_NEAREST] = FE_TONEAREST, [TO_ZERO] = FE_TOWARDZERO, [DOWNWARD] = FE_DOWNWARD, [UPWARD] = FE_UPWARD,
    };
    fesetround(modes[mode]);
}

static u32 random_below(Machine *m, u32 limit) {
    m->random = m->random * 6364136223846793005ull + 1442695040888963407ull;
    return (m->random >> 32) * limit >> 32;
}

static Running start_thread(Machine *m, Register *registers, u32 id, u32 blocks, u32 block_threads,
                            const u64 *parameters) {
    memset(registers, 0, m->program->functions * sizeof(Register));
    memcpy(registers + m->program->functions, parameters, m->program->parameters * sizeof(Register));
    Thread thread = {
        .registers = registers, .tid = id % block_threads, .ntid = block_threads, .ctaid = id / block_threads,
        .nctaid = blocks, .access = checked_access, .fail = fail, .set_rounding = set_rounding,
    };
    return (Running){thread, m, id};
}

/* Runs a thread until it pauses or returns. */
static inline int resume(Machine *m, Thread *thread, s64 *fuel) {
    thread->fuel = *fuel;
    int status = m->program->run(thread);
    *fuel = thread->fuel;
    if (status == RETURNED && m->counting) m->program->costs->instructions += thread->instructions;
    return status;
}

/* Threads start in a random order, and a random one goes on at each atomic. Between atomics a race-free thread
 * cannot tell whether others run, so more switching would find nothing more. */
static void run_threads(Machine *m, Running *running, u32 blocks, u32 block_threads, const u64 *parameters, s64 fuel) {
    const Program *program = m->program;
    u32 unstarted[SEVERAL_THREADS], waiting = blocks * block_threads, active = 0;
    for (u32 id = 0; id < waiting; id++) unstarted[id] = id;
    while (waiting || active) {
        u32 chosen = random_below(m, active + (waiting && active < RUNNING_THREADS));
        if (waiting && active < RUNNING_THREADS && random_below(m, 2)) chosen = active;
        Running *self = &running[chosen];
        if (chosen == active) {
            Register *registers = self->thread.registers;
            if (!registers) {
                if (!(registers = malloc(program->registers * sizeof(Register)))) fault(m, "the host is out of memory");
                memset(registers, POISON, program->registers * sizeof(Register));
            }
            u32 pick = random_below(m, waiting), id = unstarted[pick];
            unstarted[pick] = unstarted[--waiting];
            *self = start_thread(m, registers, id, blocks, block_threads, parameters);
            active++;
        }
        if (resume(m, &self->thread, &fuel) == RETURNED) {
            Running finished = *self;
            *self = running[--active];
            running[active] = finished;
        }
    }
}

const char *machine_launch(Machine *m, const Program *program, u64 blocks, u64 block_threads, const u64 *parameters,
                           u64 seed, u64 fuel) {
    m->line = 0;
    if (!blocks || !block_threads || blocks * block_threads > SEVERAL_THREADS) return "invalid launch configuration";
    Running *running = calloc(RUNNING_THREADS, sizeof(Running));
    if (!running) return "the host is out of memory";
    m->program = program, m->random = seed, m->launches++;
    program->costs->launches += m->counting = program->costs->counting;
    const char *volatile reason = m->reason;
    if (!setjmp(m->on_fault)) {
        if (program->cooperative) run_blocks(m, blocks, block_threads, parameters, fuel);
        else run_threads(m, running, blocks, block_threads, parameters, fuel);
        reason = NULL;
    }
    free_grid(m);
    free(m->sectors.keys);
    m->sectors = (KeySet){0};
    for (int at = 0; at < RUNNING_THREADS; at++) free(running[at].thread.registers);
    free(running);
    return reason;
}

Machine *machine_new(void) { return calloc(1, sizeof(Machine)); }

/* Returns an address for a block that its stream will `commit` later, or 0 if there are too many. */
u64 machine_promise(Machine *m, u64 size) {
    for (u32 tried = 0; tried < SLOTS; tried++) {
        u32 slot = m->next_slot++ % SLOTS;
        Block *block = &m->blocks[slot];
        if (block->state == UNUSED) {
            *block = (Block){.size = size, .state = PROMISED, .generation = block->generation % (GENERATIONS - 1) + 1};
            return ADDRESS(GLOBAL, block->generation << SLOT_BITS | slot);
        }
    }
    return 0;
}

const char *machine_commit(Machine *m, u64 address) {
    Block *block = slot_of(m, address);
    if (block->state != PROMISED) return "missing wait: memory was freed before its stream had allocated it";
    if (!(block->bytes = malloc(whole_words(block->size)))) return "the host is out of memory";
    memset(block->bytes, POISON, whole_words(block->size));
    block->state = LIVE;
    return NULL;
}

void machine_free(Machine *m, u64 address) {
    Block *block = slot_of(m, address);
    free(block->bytes);
    free(block->marks);
    *block = (Block){.generation = block->generation};
}

static u8 *device_range(Machine *m, u64 address, u64 size) {
    Block *block = live_block(m, address);
    check_bounds(m, offset_of(address), size, block->size, "device");
    return block->bytes + offset_of(address);
}

const char *machine_fill(Machine *m, u64 address, u64 byte, u64 size) {
    if (setjmp(m->on_fault)) return m->reason;
    memset(device_range(m, address, size), byte, size);
    return NULL;
}

const char *machine_copy_to_device(Machine *m, u64 address, const void *host, u64 size) {
    if (setjmp(m->on_fault)) return m->reason;
    memcpy(device_range(m, address, size), host, size);
    return NULL;
}

const char *machine_copy_to_host(Machine *m, void *host, u64 address, u64 size) {
    if (setjmp(m->on_fault)) return m->reason;
    memcpy(host, device_range(m, address, size), size);
    return NULL;
}
