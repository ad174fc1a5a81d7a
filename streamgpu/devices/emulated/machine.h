/* What a translated kernel and the machine share. It includes nothing, which keeps each kernel's compile short. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

/* The host is little-endian, so a narrow member is the low part of a wide one. */
typedef union {
    u64 u64; u32 u32; u16 u16; u8 u8;
    s64 s64; s32 s32; s16 s16; s8 s8;
    f64 f64; f32 f32;
} Register;

/* An address is a space, an index in that space, and an offset. None is one that the host could read. */
enum { GLOBAL = 1, LOCAL = 2, TABLE = 4, SHARED = 8, ANY_SPACE = 15 };
#define SPACE_SHIFT 60
#define INDEX_SHIFT 32
#define FIRST_OFFSET 0x10000ull /* So that an address just before a block still has the block's index. */
#define ADDRESS(space, index) ((u64)(space) << SPACE_SHIFT | (u64)(index) << INDEX_SHIFT | FIRST_OFFSET)
/* PTX also knows shared memory by addresses of 32 bits, which count from the start of its window. */
#define SHARED_WINDOW ((u64)SHARED << SPACE_SHIFT)
#define SHARED_INDEX_SHIFT 20
#define SHARED_ADDRESS(index) ((u64)(index) << SHARED_INDEX_SHIFT | FIRST_OFFSET)

enum { READ = 1, WRITE = 2, ATOMIC_READ = 4, ATOMIC_WRITE = 8 };
enum { UPDATE = 16 }; /* Beside ATOMIC_WRITE: it also reads, so it is an atomic operation and not just a store. */
enum { TO_NEAREST, TO_ZERO, DOWNWARD, UPWARD };
enum { RETURNED, PAUSED };
#define POISON 0xA5

enum { NO_REQUEST, FENCE, BARRIER, WARP_BARRIER, BALLOT, SHUFFLE, MATCH };

/* What a thread has paused for, if that needs other threads. The machine leaves the answer in `value`. */
typedef struct {
    u32 kind, line, lanes, source;
    u64 value;
} Request;

typedef struct Thread Thread;
struct Thread {
    /* Every function's registers, parameters and local memory. Kernels do not recurse, so one set is enough. */
    Register *registers;
    s64 fuel;
    u64 instructions;
    Request request;
    u32 tid, ntid, ctaid, nctaid, carry;
    /* Checks an access, and returns where it is on the host. */
    void *(*access)(Thread *, u64 address, int size, int kind, int spaces, int line);
    /* Ends the launch. */
    void (*fail)(Thread *, const char *reason, int line);
    void (*set_rounding)(int mode);
};

typedef struct { u64 first_register, size; } Local;
typedef struct { const void *bytes; u64 size; } Table;
typedef struct { u64 offset, size; } SharedArray;
/* Its register counts its turns since the thread entered it. Loop 0 stands for none. */
typedef struct { u32 turns_register, parent; } Loop;

/* What a kernel's launches have cost while `counting` was set. costs.py reads it. */
typedef struct { u64 counting, launches, instructions, sectors, atomics; } Costs;

typedef struct {
    /* Runs a thread until it returns, or pauses to let others run. */
    int (*run)(Thread *);
    /* The first registers say where each function resumes, and the kernel's parameters follow. */
    u64 functions, parameters, registers;
    const Local *locals;
    const Table *tables;
    u64 local_count, table_count;
    /* Whether its threads share memory, wait for each other or use fences. */
    u64 cooperative;
    const SharedArray *shared;
    u64 shared_count, shared_bytes;
    const Loop *loops;
    const u16 *loop_of_line;
    Costs *costs;
} Program;
