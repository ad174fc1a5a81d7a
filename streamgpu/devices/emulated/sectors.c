/* Counts what a launch asks of global memory. It follows machine.c.
 *
 * A GPU joins the accesses that a warp's lanes make at one instruction into a request for 32-byte sectors. Here lanes
 * run one at a time, so two accesses count as one request if they are of one warp and one instruction, in the same turn
 * of every loop around it. That is how lanes run if they converge again as early as they can. No cache is modelled. */

#define WARP_THREADS 32
#define SECTOR_BYTES 32

static u64 mixed(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
    hash = (hash ^ hash >> 32) * 0xBF58476D1CE4E5B9ull;
    return hash ^ hash >> 29;
}

/* Returns whether the key is new. It is a hash, and is not 0. */
static int add_key(Machine *m, KeySet *set, u64 key) {
    if (2 * set->count >= set->room) {
        KeySet larger = {.room = set->room ? 4 * set->room : 1024};
        larger.keys = zeroed(m, larger.room, sizeof(u64));
        for (u64 at = 0; at < set->room; at++)
            if (set->keys[at]) add_key(m, &larger, set->keys[at]);
        free(set->keys);
        *set = larger;
    }
    u64 at = key >> 1;
    for (; set->keys[at &= set->room - 1]; at++)
        if (set->keys[at] == key) return 0;
    set->keys[at] = key, set->count++;
    return 1;
}

static void count_access(Running *self, u64 address, int kind) {
    Machine *m = self->machine;
    const Program *program = m->program;
    u64 request = mixed(mixed(0, self->id / WARP_THREADS), m->line);
    for (u32 loop = program->loop_of_line[m->line]; loop; loop = program->loops[loop].parent)
        request = mixed(request, self->thread.registers[program->loops[loop].turns_register].u64);
    program->costs->sectors += add_key(m, &m->sectors, mixed(request, address / SECTOR_BYTES) | 1);
    program->costs->atomics += !!(kind & UPDATE);
}
