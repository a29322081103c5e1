// What the C that ptx.py writes is made of. A register is 64 bits, whatever its type.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef __int128 s128;

int dprintf(int, const char*, ...);
void abort(void), *calloc(u64, u64), free(void*);

#define PUN(from, to, x) \
    (((union {           \
         from a;         \
         to b;           \
     }){x})              \
         .b)
#define from_f16(x) ((float)PUN(u16, _Float16, x))
#define from_bf16(x) PUN(u32, float, (u32)(x) << 16)
#define from_f32(x) PUN(u32, float, x)
#define from_f64(x) PUN(u64, double, x)
#define to_f16(x) PUN(_Float16, u16, x)
#define to_f32(x) PUN(float, u32, x)
#define to_f64(x) PUN(double, u64, x)

static inline u64 to_bf16(float x) {
    const u32 bits = to_f32(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline u64 flushed(u32 bits) { return bits << 1 >> 24 ? bits : bits >> 31 << 31; }
static inline u64 low_bits(u64 count) { return count < 64 ? (1ul << count) - 1 : -1; }
static inline u64 at_most(u64 x, u64 limit) { return x < limit ? x : limit; }

static inline void fail(const char* why) { dprintf(2, "stand-in: %s\n", why), abort(); }

static inline void* aligned(u64 address, u64 bytes) {
    if (address & (bytes - 1)) fail("a kernel used a misaligned address");
    return (void*)address;
}

static inline u32 permute(u32 low, u32 high, u32 choices) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i, choices >>= 4) {
        const s8 byte = ((u64)high << 32 | low) >> choices % 8 * 8;
        result |= (u32)(u8)(choices & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

static inline s128 saturated(double x, s128 least, s128 most) {
    return x != x ? 0 : x <= least ? least : x >= most ? most : (s128)x;
}

static struct {
    u32 x, y, z;
} tid, ntid, ctaid, nctaid;
static u8 dynamic_shared[48 << 10] __attribute__((aligned(16)));

// An address in shared memory may have been cut to 32 bits. All such arrays lie close together.
#define in_shared(address) ((u64)dynamic_shared + (s32)((address) - (u64)dynamic_shared))

// Blocks and threads run from the last to the first, since a GPU promises no order. A thread gives
// the number of the barrier that it has come to, or 0 at its end, and keeps its registers in a
// frame.
static inline void run_grid(const u32* geometry, int (*thread)(char**, void*, int), u64 frame_bytes,
                            char** arguments) {
    nctaid.x = geometry[0], nctaid.y = geometry[1], nctaid.z = geometry[2];
    ntid.x = geometry[3], ntid.y = geometry[4], ntid.z = geometry[5];
    const u32 threads = ntid.x * ntid.y * ntid.z;
    char* frames = calloc(threads, frame_bytes);
    int at[1024];
    for (u64 block = (u64)nctaid.x * nctaid.y * nctaid.z; block--;) {
        ctaid.x = block % nctaid.x, ctaid.y = block / nctaid.x % nctaid.y;
        ctaid.z = block / nctaid.x / nctaid.y;
        for (int first = 1, waiting = 1; waiting; first = 0) {
            waiting = 0;
            for (u32 t = threads; t--;) {
                if (!first && !at[t]) continue;
                tid.x = t % ntid.x, tid.y = t / ntid.x % ntid.y, tid.z = t / ntid.x / ntid.y;
                waiting |= at[t] = thread(arguments, frames + t * frame_bytes, first ? 0 : at[t]);
            }
        }
    }
    free(frames);
}
