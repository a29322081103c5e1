// One kernel that copies any number of strided pieces. _recipes.py writes the table that it reads.
//
// The table is an array of 64-bit words: the number of pieces, a Piece for each and one more that
// ends the list, and then recipes. A piece owns a range of blocks and names its recipe, which many
// pieces may share. A recipe's work is cut into rounds, and the piece's blocks take them in turn.
// No source overlaps a destination. Nothing is included, so that NVRTC needs no headers.

typedef unsigned long long u64;
typedef long long i64;

// _recipes.py defines THREADS, TILE_BYTES and INLINE_WORDS, and knows the depths below.
enum Method { WORDS, RUNS, COLUMNS, TILES, PACKED_TILES };

struct __align__(16) Vector {
    u64 low, high;
};

struct Piece {
    u64 first;  // block
    char* dst;
    const char* src;
    u64 recipe;  // its place in the table
};

struct Recipe {
    u64 method, word, rounds;
    template <class T>
    __device__ const T& details() const {
        return *reinterpret_cast<const T*>(this + 1);
    }
};

// A block's part of a piece: rounds first, first + step, ... below end.
struct Share {
    char* dst;
    const char* src;
    unsigned first, step, end;
};

// Division by multiplication, exact for indices below 2^63.
struct Divisor {
    u64 length, magic, shift;
    // Gives the remainder, and leaves the quotient in `index`.
    __device__ __forceinline__ u64 split(u64& index) const {
        const u64 quotient = __umul64hi(2 * index, magic) >> shift;
        const u64 remainder = index - quotient * length;
        index = quotient;
        return remainder;
    }
};

struct Axis {
    Divisor divisor;
    i64 dst, src;  // strides in bytes
};

// A count, followed by that many items.
template <class T>
struct List {
    u64 count;
    __device__ const T* begin() const { return reinterpret_cast<const T*>(this + 1); }
    __device__ const T* end() const { return begin() + count; }
};

// The last item whose `first` is at most `index`.
template <class T>
__device__ const T* find(const List<T>& list, u64 index) {
    const T* found = list.begin();
    for (unsigned left = list.count; left > 1; left -= left / 2)
        if (found[left / 2].first <= index) found += left / 2;
    return found;
}

// Moves both pointers to the element with this flat index. The first axis is the fastest.
__device__ __forceinline__ void locate(const List<Axis>& axes, u64 index, char*& dst,
                                       const char*& src) {
#pragma unroll 1
    for (const Axis& axis : axes) {
        const i64 at = axis.divisor.split(index);
        dst += at * axis.dst;
        src += at * axis.src;
    }
}

// A pointer from the table could lead anywhere, for all that the compiler knows.
template <class T>
__device__ __forceinline__ T load(const char* from) {
    __builtin_assume(__isGlobal(from));
    return *reinterpret_cast<const T*>(from);
}

template <class T>
__device__ __forceinline__ void store(char* to, T value) {
    __builtin_assume(__isGlobal(to));
    *reinterpret_cast<T*>(to) = value;
}

// Every method has each thread issue several loads before its first store, to hide their latency.

// WORDS serves any geometry. Threads follow the destination, an aligned word at a time.
struct Words {
    u64 count;
    List<Axis> axes;
};

template <class Word>
__device__ __forceinline__ void copy_words(const Words& words, const Share& share) {
    constexpr int DEPTH = sizeof(Word) < 16 ? 8 : 4;
    const u64 count = words.count;
    for (unsigned round = share.first; round < share.end; round += share.step) {
        const u64 first = u64(round) * (DEPTH * THREADS) + threadIdx.x;
        Word held[DEPTH] = {};
        char* dst[DEPTH];
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            const char* src = share.src;
            dst[k] = share.dst;
            if (first + k * THREADS >= count) continue;
            locate(words.axes, first + k * THREADS, dst[k], src);
            held[k] = load<Word>(src);
        }
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
            if (first + k * THREADS < count) store(dst[k], held[k]);
    }
}

// RUNS serves long runs of bytes with any alignment. A thread fills one aligned vector of the
// destination from the two aligned vectors of the source that cover it.
struct Runs {
    u64 count, bytes;  // vectors in all, and bytes in a run
    Divisor vectors;   // the most that a run can touch
    List<Axis> axes;
};

// The 16 bytes that start `offset` bytes into the two vectors.
__device__ __forceinline__ Vector window(Vector first, Vector second, unsigned offset) {
    const bool far = offset >= 8;
    const u64 a = far ? first.high : first.low;
    const u64 b = far ? second.low : first.high;
    const u64 c = far ? second.high : second.low;
    const unsigned bits = offset % 8 * 8;
    return {a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
}

__device__ __forceinline__ void copy_runs(const Runs& runs, const Share& share) {
    constexpr int DEPTH = 2;
    const u64 count = runs.count;
    const i64 bytes = runs.bytes;
    for (unsigned round = share.first; round < share.end; round += share.step) {
        Vector first[DEPTH] = {}, second[DEPTH] = {};
        char* dst[DEPTH];
        int offset[DEPTH], from[DEPTH], to[DEPTH];  // bytes [from, to) of the vector are the run's
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            u64 index = (u64(round) * DEPTH + k) * THREADS + threadIdx.x;
            const bool wanted = index < count;
            const u64 vector = runs.vectors.split(index);
            const char* src = share.src;
            dst[k] = share.dst;
            locate(runs.axes, index, dst[k], src);
            const i64 start = 16 * vector - reinterpret_cast<u64>(dst[k]) % 16;
            dst[k] += start;
            offset[k] = reinterpret_cast<u64>(src + start) % 16;
            src += start - offset[k];
            from[k] = start < 0 ? -start : 0;
            to[k] = !wanted ? 0 : bytes - start < 16 ? bytes - start : 16;
            // Only a vector that holds a byte of the run is read, so it lies in the allocation.
            if (from[k] < to[k] && offset[k] + from[k] < 16) first[k] = load<Vector>(src);
            if (from[k] < to[k] && offset[k] + to[k] > 16) second[k] = load<Vector>(src + 16);
        }
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            const Vector vector = window(first[k], second[k], offset[k]);
            if (to[k] - from[k] == 16)
                store(dst[k], vector);
            else
                for (int i = from[k]; i < to[k]; ++i)
                    dst[k][i] = (i < 8 ? vector.low : vector.high) >> i % 8 * 8;
        }
    }
}

// COLUMNS serves narrow strips with the same number of rows, laid side by side. A thread keeps to
// one column of words, so a warp writes whole lines of a concatenation, however narrow its parts.
struct Strip {
    u64 first;  // column
    char* dst;
    const char* src;
    i64 dst_stride, src_stride;
};

struct Columns {
    u64 rows, count, panels;  // a panel is THREADS columns, or all of them if there are fewer
    List<Strip> strips;
};

template <class Word>
__device__ __forceinline__ void copy_columns(const Columns& columns, const Share& share) {
    constexpr int DEPTH = sizeof(Word) <= 4 ? 16 : 64 / sizeof(Word);
    const unsigned width = columns.count < THREADS ? columns.count : THREADS;
    const unsigned height = THREADS / width, panels = columns.panels, block = share.first;
    // The blocks are a multiple of the panels, so a block stays in one panel.
    const u64 column = u64(block % panels) * THREADS + threadIdx.x % width;
    if (threadIdx.x >= width * height || column >= columns.count) return;
    const Strip strip = *find(columns.strips, column);
    const u64 rows = columns.rows, inset = (column - strip.first) * sizeof(Word);
    const u64 leap = u64(share.step / panels) * (height * DEPTH);
    const i64 dst_step = height * strip.dst_stride, src_step = height * strip.src_stride;
    u64 row = u64(block / panels) * (height * DEPTH) + threadIdx.x / width;
    for (; row < rows; row += leap) {
        const unsigned left = rows - row < DEPTH * THREADS ? rows - row : DEPTH * THREADS;
        const char* src = strip.src + i64(row) * strip.src_stride + inset;
        Word held[DEPTH] = {};
#pragma unroll
        for (int k = 0; k < DEPTH; ++k, src += src_step)
            if (k * height < left) held[k] = load<Word>(src);
        char* dst = strip.dst + i64(row) * strip.dst_stride + inset;
#pragma unroll
        for (int k = 0; k < DEPTH; ++k, dst += dst_step)
            if (k * height < left) store(dst, held[k]);
    }
}

// TILES serves permutations. A tile is a box that is long along the fastest axes of both sides. It
// is read in the source's order into shared memory, and written in the destination's. The last tile
// along an axis is moved back to end with it, so all tiles are whole and have the same offsets.
struct Cut {
    Divisor tiles;
    u64 length, last;  // of a tile, and where the last one starts
    i64 dst, src;
};

struct TileAxis {
    u64 length, magic;
    i64 memory, slot;  // strides in words
};

// The order in which one side's threads visit a tile, a pack of words at a time.
struct Order {
    u64 slot_step;  // between the words of a pack
    List<TileAxis> axes;
};

struct Tiles {
    u64 count;       // packs in a tile
    List<Cut> cuts;  // followed by the source's Order and the destination's
};

// A pack's way in and out of shared memory. Several small words are held in one register.
template <class Word>
__device__ __forceinline__ void put(Word* slot, unsigned, Word pack) {
    *slot = pack;
}

template <class Word>
__device__ __forceinline__ void take(const Word* slot, unsigned, Word& pack) {
    pack = *slot;
}

struct Packed {
    unsigned bits;
};

template <class Word>
__device__ __forceinline__ void put(Word* slot, unsigned step, Packed pack) {
    for (unsigned i = 0; i < 4 / sizeof(Word); ++i)
        slot[i * step] = pack.bits >> 8 * sizeof(Word) * i;
}

template <class Word>
__device__ __forceinline__ void take(const Word* slot, unsigned step, Packed& pack) {
    for (unsigned i = 0; i < 4 / sizeof(Word); ++i)
        pack.bits |= unsigned(slot[i * step]) << 8 * sizeof(Word) * i;
}

// Stops the compiler from keeping, for the whole loop, every address that it derives from a value.
template <class T>
__device__ __forceinline__ T opaque(T value) {
    asm volatile("" : "+r"(value));
    return value;
}

template <int DEPTH>
__device__ __forceinline__ void visit(const Order& order, int (&memory)[DEPTH],
                                      unsigned (&slots)[DEPTH], int half) {
    unsigned index[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) index[k] = k * THREADS + threadIdx.x;
#pragma unroll 1
    for (const TileAxis& axis : order.axes) {
        const unsigned length = axis.length, magic = axis.magic, slot = axis.slot << 16 * half;
        const int stride = axis.memory;
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            const unsigned quotient = __umulhi(2 * index[k], magic);
            const int at = index[k] - quotient * length;
            index[k] = quotient;
            memory[k] += at * stride;
            slots[k] += at * slot;
        }
    }
}

template <class Word, class Pack>
__device__ __forceinline__ void copy_tiles(const Tiles& tiles, const Share& share, Vector* shared) {
    constexpr int DEPTH = sizeof(Word) <= 4 ? 8 : 32 / sizeof(Word);
    const Order& reading = *reinterpret_cast<const Order*>(tiles.cuts.end());
    const Order& writing = *reinterpret_cast<const Order*>(reading.axes.end());
    const unsigned steps = reading.slot_step | writing.slot_step << 16;
    const int left = tiles.count - threadIdx.x;
    Word* const tile = reinterpret_cast<Word*>(shared);

    int from[DEPTH] = {}, to[DEPTH] = {};
    unsigned slots[DEPTH] = {};  // the slot to fill in the low half, the slot to drain in the high
    visit(reading, from, slots, 0);
    visit(writing, to, slots, 1);

    for (unsigned round = share.first; round < share.end; round += share.step) {
        char* dst = share.dst;
        const char* src = share.src;
        u64 index = round;
#pragma unroll 1
        for (const Cut& cut : tiles.cuts) {
            const u64 start = cut.tiles.split(index) * cut.length;
            const i64 at = start < cut.last ? start : cut.last;
            dst += at * cut.dst;
            src += at * cut.src;
        }
        Pack held[DEPTH] = {};
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
            if (k * THREADS < left)
                held[k] = load<Pack>(src + opaque(from[k]) * i64(sizeof(Word)));
        __syncthreads();  // the previous tile has been drained
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
            if (k * THREADS < left)
                put(tile + (opaque(slots[k]) & 0xffff), steps & 0xffff, held[k]);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            if (k * THREADS >= left) continue;
            Pack pack = {};
            take(tile + (opaque(slots[k]) >> 16), steps >> 16, pack);
            store(dst + opaque(to[k]) * i64(sizeof(Word)), pack);
        }
    }
}

template <class Word>
__device__ __forceinline__ void copy(const Recipe& recipe, const Share& share, Vector* shared) {
    if (recipe.method == WORDS)
        copy_words<Word>(recipe.details<Words>(), share);
    else if (recipe.method == COLUMNS)
        copy_columns<Word>(recipe.details<Columns>(), share);
    else if (recipe.method == TILES)
        copy_tiles<Word, Word>(recipe.details<Tiles>(), share, shared);
    else if constexpr (sizeof(Word) < 4)
        copy_tiles<Word, Packed>(recipe.details<Tiles>(), share, shared);
}

// A short table travels with the launch. Before sm_70 each thread would copy it.
struct Inline {
    u64 words[INLINE_WORDS];
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    copy_pieces(const IN_PLACE Inline given, const u64* uploaded) {
    __shared__ Vector shared[TILE_BYTES / 16];
    const u64* table = uploaded ? uploaded : given.words;
    // NVRTC 12.9 and 13.0 read freed memory if they can trace `given`, and now and then crash.
    asm("" : "+l"(table));
    const Piece* const piece = find(*reinterpret_cast<const List<Piece>*>(table), blockIdx.x);
    const Recipe& recipe = *reinterpret_cast<const Recipe*>(table + piece->recipe);
    const unsigned first = piece[0].first, end = piece[1].first, rounds = recipe.rounds;
    const Share share = {piece->dst, piece->src, blockIdx.x - first, end - first, rounds};
    if (recipe.method == RUNS) return copy_runs(recipe.details<Runs>(), share);
    switch (recipe.word) {
        case 1: return copy<unsigned char>(recipe, share, shared);
        case 2: return copy<unsigned short>(recipe, share, shared);
        case 4: return copy<unsigned>(recipe, share, shared);
        case 8: return copy<u64>(recipe, share, shared);
        default: return copy<Vector>(recipe, share, shared);
    }
}
