/* Launches whose threads cooperate: shared memory, barriers, warp operations and fences. It follows sectors.c.
 *
 * A few blocks are resident at a time and start in a random order, so a block that waits for one that has not started
 * runs away, as it may on a GPU. Lanes do not run in step. Two accesses to a byte race unless both read, both are
 * atomic, or one happens before the other: by a barrier, a warp barrier, or a pair of fences around an atomic flag. */

#define RESIDENT_BLOCKS 3
#define MOST_WARPS 32
#define ALL_LANES 0xFFFFFFFFu
#define MOST_COOPERATING (1 << 11)
#define LAST_TIME ((1u << 18) - 1)
#define FLAG_BUCKETS 1024

/* Accesses that are not ordered among themselves are remembered as one, by all threads of the scope that holds them. */
enum { ONE_THREAD, ONE_WARP, ONE_BLOCK, WHOLE_GRID };

/* `time` is by the clock of the thread's block, which starts at 1 and ticks at each barrier and fence. */
typedef union {
    struct { u32 thread : 11, scope : 2, atomic : 1, time : 18; };
    u32 bits;
} Access;

/* The last reads and writes of each byte of a buffer, in this launch. Either may be NULL, for none. */
typedef struct History {
    struct History *next;
    Block *block;
    Access *reads, *writes;
} History;

/* A vector clock: each thread's accesses before its time here are visible. NULL stands for zeros. */
typedef u32 *Clock;

/* What the threads that set an atomic flag had seen at their last fences. */
typedef struct Flag {
    struct Flag *next;
    u64 address;
    Clock released;
} Flag;

typedef struct ThreadBlock ThreadBlock;

typedef struct {
    Running running;
    ThreadBlock *block;
    u32 lanes_synced[WARP_THREADS];
    Clock seen, released, to_acquire;
} Member;

struct ThreadBlock {
    Member *members;
    u8 *shared;
    History history;
    u32 alive, now, synced, warps_synced[MOST_WARPS];
    u32 at_barrier, barrier_line, barrier_votes, waiting_lanes[MOST_WARPS];
    Clock seen;
};

typedef struct Grid {
    u32 threads, block_threads, runnable_count;
    ThreadBlock resident[RESIDENT_BLOCKS];
    Member *runnable[MOST_COOPERATING];
    History *histories;
    Flag *flags[FLAG_BUCKETS];
} Grid;

/* Clocks. */

static void join(Machine *m, Clock *into, const Clock other) {
    if (!other) return;
    if (!*into) *into = zeroed(m, m->grid->threads, sizeof(u32));
    for (u32 id = 0; id < m->grid->threads; id++)
        if ((*into)[id] < other[id]) (*into)[id] = other[id];
}

static void forget(Clock *clock) {
    free(*clock);
    *clock = NULL;
}

static u32 tick(Machine *m, ThreadBlock *block) {
    if (block->now == LAST_TIME) fault(m, "runaway kernel: a block has passed %u barriers and fences", LAST_TIME);
    return ++block->now;
}

static inline u32 later(u32 one, u32 other) { return one > other ? one : other; }

/* The time before which a thread's accesses are visible to `self`. */
static inline u32 visible_until(const Member *self, u32 id) {
    const ThreadBlock *block = self->block;
    const Thread *thread = &self->running.thread;
    u32 tid = id - thread->ctaid * thread->ntid, time = 0;
    if (id == self->running.id) return block->now + 1;
    if (tid < thread->ntid) time = block->synced;
    if (tid / WARP_THREADS == thread->tid / WARP_THREADS)
        time = later(time, later(block->warps_synced[tid / WARP_THREADS], self->lanes_synced[tid % WARP_THREADS]));
    return later(time, later(self->seen ? self->seen[id] : 0, block->seen ? block->seen[id] : 0));
}

static inline int happens_before(Access access, const Member *self) {
    if (access.scope == ONE_THREAD) return access.time < visible_until(self, access.thread);
    if (access.scope == WHOLE_GRID) return 0;
    u32 size = access.scope == ONE_WARP ? WARP_THREADS : self->running.thread.ntid, first = access.thread / size * size;
    if (first / self->running.thread.ntid == self->running.thread.ctaid && access.time < self->block->synced) return 1;
    for (u32 id = first; id < first + size; id++)
        if (access.time >= visible_until(self, id)) return 0;
    return 1;
}

/* A fence acquires what the flags that its thread has read were given, and then releases all that it has seen. */
static void pass_fence(Machine *m, Member *self) {
    join(m, &self->seen, self->to_acquire);
    forget(&self->to_acquire);
    if (!self->released) self->released = zeroed(m, m->grid->threads, sizeof(u32));
    for (u32 id = 0; id < m->grid->threads; id++) self->released[id] = visible_until(self, id);
    tick(m, self->block);
}

static void use_flag(Member *self, u64 address, int kind) {
    Machine *m = self->running.machine;
    Flag **bucket = &m->grid->flags[address / 8 % FLAG_BUCKETS], *flag = *bucket;
    while (flag && flag->address != address) flag = flag->next;
    if (flag) join(m, &self->to_acquire, flag->released);
    if (kind == ATOMIC_READ || !self->released) return;
    if (!flag) {
        flag = zeroed(m, 1, sizeof(Flag));
        *flag = (Flag){*bucket, address};
        *bucket = flag;
    }
    join(m, &flag->released, self->released);
}

/* Races. */

static inline Access joined(Access earlier, Access now, const Member *self) {
    if (!earlier.bits || happens_before(earlier, self)) return now;
    u32 block_threads = self->running.thread.ntid;
    u32 scope = earlier.thread / WARP_THREADS == now.thread / WARP_THREADS   ? ONE_WARP
              : earlier.thread / block_threads == now.thread / block_threads ? ONE_BLOCK
                                                                             : WHOLE_GRID;
    now.scope = later(scope, earlier.scope), now.atomic &= earlier.atomic;
    return now;
}

static inline int races(Access earlier, Access now, const Member *self) {
    return earlier.bits && !(earlier.atomic && now.atomic) && !happens_before(earlier, self);
}

static void note_access(Member *self, History *history, u64 limit, u64 offset, u64 size, int kind, const char *space) {
    Machine *m = self->running.machine;
    int writes = kind & (WRITE | ATOMIC_WRITE);
    Access now = {{self->running.id, ONE_THREAD, kind >= ATOMIC_READ, self->block->now}};
    Access **own = writes ? &history->writes : &history->reads, read = {0}, write = {0}, result = now;
    if (!*own) *own = zeroed(m, limit, sizeof(Access));
    for (u64 at = offset; at < offset + size; at++) {
        Access its_read = history->reads ? history->reads[at] : read;
        Access its_write = history->writes ? history->writes[at] : write;
        if (its_read.bits != read.bits || its_write.bits != write.bits) { /* Mostly, all its bytes have one history. */
            read = its_read, write = its_write;
            int with_write = races(write, now, self);
            if (with_write || (writes && races(read, now, self)))
                fault(m, "data race: thread %u %s offset %llu of %s of %llu bytes, which another thread %s",
                      self->running.id, writes ? "writes" : "reads", at, space, limit, with_write ? "writes" : "reads");
            result = joined(writes ? write : read, now, self);
        }
        (*own)[at] = result;
    }
}

static void check_order(Running *running, Block *block, u64 address, u64 size, int kind) {
    Machine *m = running->machine;
    if (!block->history) {
        block->history = zeroed(m, 1, sizeof(History));
        *block->history = (History){m->grid->histories, block};
        m->grid->histories = block->history;
    }
    note_access((Member *)running, block->history, block->size, offset_of(address), size, kind, "a buffer");
    if (kind >= ATOMIC_READ) use_flag((Member *)running, address, kind);
}

static void *shared_access(Running *running, u64 address, int size, int kind) {
    Machine *m = running->machine;
    ThreadBlock *block = ((Member *)running)->block;
    u64 index = (address - SHARED_WINDOW) >> SHARED_INDEX_SHIFT;
    if (index >= m->program->shared_count) fault(m, "illegal address: %#llx is not shared memory", address);
    const SharedArray *array = &m->program->shared[index];
    s64 offset = address - SHARED_WINDOW - SHARED_ADDRESS(index);
    check_bounds(m, offset, size, array->size, "shared");
    offset += array->offset;
    note_access((Member *)running, &block->history, m->program->shared_bytes, offset, size, kind, "shared memory");
    return block->shared + offset;
}

/* Barriers and warp operations. A thread that waits is not among the runnable. */

static void wake(Grid *grid, Member *member) {
    member->running.thread.request.kind = NO_REQUEST;
    grid->runnable[grid->runnable_count++] = member;
}

static Request *request_of(Member *member) { return &member->running.thread.request; }

static void reach_barrier(Machine *m, Member *self) {
    ThreadBlock *block = self->block;
    if (block->at_barrier++ && block->barrier_line != m->line)
        fault(m, "divergent barrier: thread %u is here, and another of its block is at the barrier at line %u",
              self->running.id, block->barrier_line);
    block->barrier_line = m->line, block->barrier_votes += request_of(self)->value;
    if (block->at_barrier < m->grid->block_threads) return;
    block->synced = tick(m, block);
    for (Member *member = block->members; block->at_barrier; member++, block->at_barrier--) {
        join(m, &block->seen, member->seen);
        forget(&member->seen);
        request_of(member)->value = block->barrier_votes;
        wake(m->grid, member);
    }
    block->barrier_votes = 0;
}

#define EACH_LANE(lane, lanes) for (u32 left = lanes, lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)

static void sync_lanes(Machine *m, Member *warp, u32 lanes) {
    ThreadBlock *block = warp->block;
    u32 time = tick(m, block);
    Member *first = warp + __builtin_ctz(lanes);
    EACH_LANE(lane, lanes) join(m, &first->seen, warp[lane].seen);
    EACH_LANE(lane, lanes) join(m, &warp[lane].seen, first->seen);
    if (lanes == ALL_LANES) block->warps_synced[(warp - block->members) / WARP_THREADS] = time;
    else EACH_LANE(lane, lanes) EACH_LANE(other, lanes) warp[lane].lanes_synced[other] = time;
}

static void reach_warp_operation(Machine *m, Member *self) {
    u32 tid = self->running.thread.tid, *waiting = &self->block->waiting_lanes[tid / WARP_THREADS];
    u32 kind = request_of(self)->kind, lanes = request_of(self)->lanes, votes = 0;
    Member *warp = self - tid % WARP_THREADS;
    if (!(lanes >> tid % WARP_THREADS & 1))
        fault(m, "wrong warp mask: thread %u is not in its own mask %#x", self->running.id, lanes);
    if (kind == SHUFFLE && !(lanes >> request_of(self)->source & 1))
        fault(m, "wrong warp mask: thread %u reads lane %u, which is not in its mask %#x", self->running.id,
              request_of(self)->source, lanes);
    if (((*waiting |= 1u << tid % WARP_THREADS) & lanes) != lanes) return;
    u64 values[WARP_THREADS];
    EACH_LANE(lane, lanes) {
        const Request *its = request_of(warp + lane);
        if (its->kind != kind || its->lanes != lanes) return; /* It may yet come, from an operation of other lanes. */
        values[lane] = its->value, votes |= (u32)(its->value != 0) << lane;
    }
    *waiting &= ~lanes;
    if (kind == WARP_BARRIER) sync_lanes(m, warp, lanes);
    EACH_LANE(lane, lanes) {
        Request *its = request_of(warp + lane);
        its->value = kind == BALLOT ? votes : kind == SHUFFLE ? values[its->source] : 0;
        if (kind == MATCH) EACH_LANE(other, lanes) its->value |= (u64)(values[other] == values[lane]) << other;
        wake(m->grid, warp + lane);
    }
}

/* Nothing can run, though a block is resident. A warp's fault comes first, since it also keeps lanes from a barrier. */
static _Noreturn void explain_deadlock(Machine *m) {
    ThreadBlock *block = m->grid->resident;
    while (!block->alive) block++;
    for (Member *member = block->members; member < block->members + m->grid->block_threads; member++)
        if (request_of(member)->kind > BARRIER) {
            m->line = request_of(member)->line;
            fault(m, "wrong warp mask: thread %u waits for the lanes %#x, and some never come with that mask",
                  member->running.id, request_of(member)->lanes);
        }
    m->line = block->barrier_line;
    fault(m, "divergent barrier: %u threads of a block wait here, and the others have ended", block->at_barrier);
}

/* The scheduler. */

static void free_block(Grid *grid, ThreadBlock *block) {
    for (Member *member = block->members; member && member < block->members + grid->block_threads; member++)
        free(member->seen), free(member->released), free(member->to_acquire);
    free(block->members), free(block->shared), free(block->seen);
    free(block->history.reads), free(block->history.writes);
    *block = (ThreadBlock){0};
}

static void free_grid(Machine *m) {
    Grid *grid = m->grid;
    if (!grid) return;
    for (int at = 0; at < RESIDENT_BLOCKS; at++) free_block(grid, &grid->resident[at]);
    for (History *history; (history = grid->histories); free(history)) {
        grid->histories = history->next, history->block->history = NULL;
        free(history->reads), free(history->writes);
    }
    for (int at = 0; at < FLAG_BUCKETS; at++)
        for (Flag *flag; (flag = grid->flags[at]); free(flag)) grid->flags[at] = flag->next, free(flag->released);
    free(grid);
    m->grid = NULL;
}

static void start_block(Machine *m, ThreadBlock *block, u32 index, const u64 *parameters) {
    Grid *grid = m->grid;
    u32 size = grid->block_threads;
    free_block(grid, block);
    block->members = zeroed(m, size, sizeof(Member));
    block->shared = memset(zeroed(m, m->program->shared_bytes, 1), POISON, m->program->shared_bytes);
    block->alive = size, block->now = 1;
    for (u32 tid = 0; tid < size; tid++) {
        Register *registers = m->spare_registers + ((block - grid->resident) * size + tid) * m->program->registers;
        Member *member = &block->members[tid];
        member->running = start_thread(m, registers, index * size + tid, grid->threads / size, size, parameters);
        member->block = block;
        wake(grid, member);
    }
}

/* The registers of so many threads take longer to fault in than a small launch takes to run, so they are kept. */
static void reserve_registers(Machine *m, u64 count) {
    if (count <= m->spare_register_count) return;
    free(m->spare_registers);
    m->spare_registers = NULL, m->spare_register_count = 0;
    m->spare_registers = memset(zeroed(m, count, sizeof(Register)), POISON, count * sizeof(Register));
    m->spare_register_count = count;
}

static void run_blocks(Machine *m, u32 blocks, u32 block_threads, const u64 *parameters, s64 fuel) {
    if (block_threads % WARP_THREADS || blocks * block_threads > MOST_COOPERATING)
        fault(m, "invalid launch configuration: threads cooperate in whole warps, and %d at most", MOST_COOPERATING);
    Grid *grid = m->grid = zeroed(m, 1, sizeof(Grid));
    grid->threads = blocks * block_threads, grid->block_threads = block_threads;
    u32 unstarted[MOST_COOPERATING / WARP_THREADS], waiting = blocks, ended = 0;
    u32 resident = blocks < RESIDENT_BLOCKS ? blocks : RESIDENT_BLOCKS;
    reserve_registers(m, resident * block_threads * m->program->registers);
    for (u32 at = 0; at < blocks; at++) { /* Block 0, which others are likeliest to wait for, starts last. */
        u32 pick = at ? 1 + random_below(m, at) : 0;
        unstarted[at] = pick < at ? unstarted[pick] : at, unstarted[pick] = at;
    }
    for (u32 at = 0; at < resident; at++) start_block(m, &grid->resident[at], unstarted[--waiting], parameters);
    while (ended < blocks) {
        if (!grid->runnable_count) explain_deadlock(m);
        u32 chosen = random_below(m, grid->runnable_count);
        Member *self = grid->runnable[chosen];
        grid->runnable[chosen] = grid->runnable[--grid->runnable_count];
        if (resume(m, &self->running.thread, &fuel) == RETURNED) {
            if (--self->block->alive) continue;
            ended++;
            if (waiting) start_block(m, self->block, unstarted[--waiting], parameters);
            continue;
        }
        u32 kind = request_of(self)->kind;
        m->line = request_of(self)->line;
        if (kind == FENCE) pass_fence(m, self);
        if (kind <= FENCE) wake(grid, self);
        else if (kind == BARRIER) reach_barrier(m, self);
        else reach_warp_operation(m, self);
    }
}
