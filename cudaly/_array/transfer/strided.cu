// The kernels behind copies, fills, casts and `all_reduce`. strided.py plans their work and mirrors these structures.
// After a change, run .ci/make_ptx.py. They include no header, and choose types at run time to keep the PTX small.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int MOST_AXES = 40;

// Up to 16 bytes of any type, from the lowest. Those beyond the type's size are zero once loaded, and never stored.
struct alignas(16) Bits {
    u64 low, high;
};

// Strides are in bytes.
struct Axis {
    u64 length;
    i64 target, source;
};

// Pairs of addresses, numbered along the innermost axis first. There is at least one axis.
struct Walk {
    u64 target, source;
    u64 flip_low, flip_high;  // bits to invert in each word read: a sign to conjugate, or the value of a fill
    u64 rank;
    Axis axes[MOST_AXES];
};

template <typename T> __device__ T& at(u64 address) { return *static_cast<T*>(__cvta_global_to_generic(address)); }

// Takes the innermost coordinate off a number. The compiler divides in 32 bits whenever both operands fit.
__device__ u64 take(u64& number, u64 length) {
    u64 rest = number / length, coordinate = number - rest * length;
    number = rest;
    return coordinate;
}

// Moves N pairs of addresses to the points with these numbers, among the axes from `first` on.
template <int N> __device__ void locate(const Walk& walk, int first, u64* numbers, u64* targets, u64* sources) {
    int rank = walk.rank;
#pragma unroll 1
    for (int position = first; position < rank; ++position) {
        Axis axis = walk.axes[position];
        u64 coordinates[N];
        for (int i = 0; i < N; ++i) coordinates[i] = numbers[i];
        if (position < rank - 1)
            for (int i = 0; i < N; ++i) coordinates[i] = take(numbers[i], axis.length);
        for (int i = 0; i < N; ++i) {
            targets[i] += coordinates[i] * axis.target;
            sources[i] += coordinates[i] * axis.source;
        }
    }
}

// ---- Casts

enum Kind { BOOL, SIGNED, UNSIGNED, FLOAT, COMPLEX, BFLOAT };

// A double holds every narrower float exactly, so a cast through one rounds only once.
__device__ double decode_real(u64 bits, int kind, int size) {
    if (size == 8) return __longlong_as_double(bits);
    if (size == 4) return __uint_as_float(bits);
    if (kind == BFLOAT) return __uint_as_float(bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

// A float that was cut towards zero, with its last bit set if that lost anything. A bfloat16 rounded from this is the
// one nearest to the first number.
__device__ float made_odd(float cut, bool is_inexact) { return __uint_as_float(__float_as_uint(cut) | is_inexact); }

// `single` is the same number as a float: `made_odd` for a bfloat16, and otherwise the nearest.
__device__ u64 encode_real(double value, float single, int kind, int size) {
    if (size == 8) return __double_as_longlong(value);
    u32 bits = __float_as_uint(single);
    if (size == 4) return bits;
    if (kind == BFLOAT) return single != single ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    u16 half;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
    return half;
}

__device__ __noinline__ Bits cast(u64 low, u64 high, int from, int from_size, int to, int to_size) {
    double real, imaginary = 0;
    float single;
    if (from <= UNSIGNED) {
        int spare = 64 - 8 * from_size;
        u64 whole = from == BOOL ? low != 0 : from == SIGNED ? i64(low << spare) >> spare : low;
        if (to <= UNSIGNED) return {to == BOOL ? whole != 0 : whole, 0};
        real = from == SIGNED ? double(i64(whole)) : double(whole);
        single = from == SIGNED ? float(i64(whole)) : float(whole);
        if (to == BFLOAT) {
            float cut = from == SIGNED ? __ll2float_rz(whole) : __ull2float_rz(whole);
            single = made_odd(cut, (from == SIGNED ? u64(i64(cut)) : u64(cut)) != whole);
        }
    } else {
        real = decode_real(low, from, from == COMPLEX ? from_size / 2 : from_size);
        if (from == COMPLEX) imaginary = from_size == 16 ? __longlong_as_double(high) : __uint_as_float(low >> 32);
        if (to == BOOL) return {real != 0 || imaginary != 0, 0};
        if (to <= UNSIGNED) return {real < 0 ? u64(i64(real)) : u64(real), 0};
        single = to == BFLOAT ? made_odd(__double2float_rz(real), __double2float_rz(real) != real) : float(real);
    }
    if (to != COMPLEX) return {encode_real(real, single, to, to_size), 0};
    if (to_size == 16) return {u64(__double_as_longlong(real)), u64(__double_as_longlong(imaginary))};
    return {__float_as_uint(single) | u64(__float_as_uint(imaginary)) << 32, 0};
}

// ---- Word by word

constexpr int THREADS = 256;
constexpr int WORDS = 4;  // that a thread loads before it stores any, to hide the latency of memory

template <typename Word> __device__ Bits widen(Word word) { return {word, 0}; }
template <> __device__ Bits widen(Bits word) { return word; }
template <typename Word> __device__ Word narrow(Bits bits) { return bits.low; }
template <> __device__ Bits narrow(Bits bits) { return bits; }

__device__ Bits flipped(Bits bits, const Walk& walk) { return {bits.low ^ walk.flip_low, bits.high ^ walk.flip_high}; }

template <typename Word> __device__ void load(Bits* words, const u64* addresses, const bool* live) {
    for (int i = 0; i < WORDS; ++i)
        if (live[i]) words[i] = widen(at<Word>(addresses[i]));
}

template <typename Word> __device__ void store(const Bits* words, const u64* addresses, const bool* live) {
    for (int i = 0; i < WORDS; ++i)
        if (live[i]) at<Word>(addresses[i]) = narrow<Word>(words[i]);
}

// A source of size 0 reads as zeros, which makes a fill. Words are cast if their kinds or sizes differ.
extern "C" __global__ void __launch_bounds__(THREADS)
    move(u64 count, int to, int to_size, int from, int from_size, const Walk walk) {
    u64 numbers[WORDS], targets[WORDS], sources[WORDS];
    bool live[WORDS];
    for (int i = 0; i < WORDS; ++i) {
        numbers[i] = (u64(blockIdx.x) * WORDS + i) * THREADS + threadIdx.x;
        live[i] = numbers[i] < count;
        targets[i] = walk.target;
        sources[i] = walk.source;
    }
    if (!live[0]) return;
    locate<WORDS>(walk, 0, numbers, targets, sources);

    Bits words[WORDS] = {};
    if (from_size == 16) load<Bits>(words, sources, live);
    else if (from_size == 8) load<u64>(words, sources, live);
    else if (from_size == 4) load<u32>(words, sources, live);
    else if (from_size == 2) load<u16>(words, sources, live);
    else if (from_size == 1) load<u8>(words, sources, live);

    for (int i = 0; i < WORDS; ++i) words[i] = flipped(words[i], walk);
    if (from_size && (from != to || from_size != to_size))
        for (int i = 0; i < WORDS; ++i)
            if (live[i]) words[i] = cast(words[i].low, words[i].high, from, from_size, to, to_size);

    if (to_size == 16) store<Bits>(words, targets, live);
    else if (to_size == 8) store<u64>(words, targets, live);
    else if (to_size == 4) store<u32>(words, targets, live);
    else if (to_size == 2) store<u16>(words, targets, live);
    else store<u8>(words, targets, live);
}

// ---- Tile by tile

constexpr int EDGE = 32;
constexpr int ROWS = 4;  // of threads in a block, so each thread has 8 loads in flight

// The target is densest along axis 0, and the source along axis 1. A block reads one tile along the latter and writes
// it along the former, so that a warp touches neighbouring words both times.
template <typename Word> __device__ void transpose(const Walk& walk) {
    constexpr int PADDING = sizeof(Word) < 4 ? 4 / sizeof(Word) : 1;  // puts a column's words in different banks
    __shared__ Word tile[EDGE][EDGE + PADDING];

    Axis written = walk.axes[0], read = walk.axes[1];
    u64 number = blockIdx.x;
    u64 written_start = EDGE * take(number, (written.length + EDGE - 1) / EDGE);
    u64 read_start = EDGE * take(number, (read.length + EDGE - 1) / EDGE);
    u64 target = walk.target, source = walk.source;
    locate<1>(walk, 2, &number, &target, &source);
    int written_length = min(written.length - written_start, u64(EDGE));
    int read_length = min(read.length - read_start, u64(EDGE));
    int x = threadIdx.x, y = threadIdx.y;

    Word words[EDGE / ROWS] = {};
    source += (written_start + y) * written.source + (read_start + x) * read.source;
    int rows = x < read_length ? written_length - y : 0;
    for (int i = 0; i < EDGE / ROWS; ++i, source += ROWS * written.source)
        if (i * ROWS < rows) words[i] = at<Word>(source);
    for (int i = 0; i < EDGE / ROWS; ++i) tile[y + i * ROWS][x] = words[i];
    __syncthreads();

    target += (written_start + x) * written.target + (read_start + y) * read.target;
    rows = x < written_length ? read_length - y : 0;
    for (int i = 0; i < EDGE / ROWS; ++i, target += ROWS * read.target)
        if (i * ROWS < rows) at<Word>(target) = narrow<Word>(flipped(widen(tile[x][y + i * ROWS]), walk));
}

// A kernel for each size, so that none reserves more shared memory than its tile.
extern "C" __global__ void __launch_bounds__(EDGE * ROWS) transpose1(const Walk walk) { transpose<u8>(walk); }
extern "C" __global__ void __launch_bounds__(EDGE * ROWS) transpose2(const Walk walk) { transpose<u16>(walk); }
extern "C" __global__ void __launch_bounds__(EDGE * ROWS) transpose4(const Walk walk) { transpose<u32>(walk); }
extern "C" __global__ void __launch_bounds__(EDGE * ROWS) transpose8(const Walk walk) { transpose<u64>(walk); }
extern "C" __global__ void __launch_bounds__(EDGE * ROWS) transpose16(const Walk walk) { transpose<Bits>(walk); }

// ---- Combining two arrays

enum Operator { SUM, MIN, MAX };

// A sum that is rounded twice is still the nearest, since each wider type has over twice the digits of the next.
__device__ __noinline__ u64 combined(u64 ours, u64 theirs, int op, int kind, int size) {
    bool is_below;
    if (kind == BOOL) return op == MIN ? ours && theirs : ours || theirs;
    if (kind <= UNSIGNED) {
        if (op == SUM) return ours + theirs;
        int spare = 64 - 8 * size;
        is_below = kind == SIGNED ? i64(ours << spare) < i64(theirs << spare) : ours < theirs;
    } else {
        double a = decode_real(ours, kind, size), b = decode_real(theirs, kind, size);
        if (op == SUM) return encode_real(a + b, float(a + b), kind, size);
        if (a != a || b != b) return a != a ? ours : theirs;
        is_below = a < b;
    }
    return is_below == (op == MIN) ? ours : theirs;
}

template <typename Word> __device__ void combine_words(u64 count, int op, int kind, u64 target, u64 source) {
    u64 first = u64(blockIdx.x) * WORDS * THREADS + threadIdx.x;
    Word ours[WORDS], theirs[WORDS];
    for (int i = 0; i < WORDS; ++i)
        if (first + i * THREADS < count) {
            ours[i] = at<Word>(target + (first + i * THREADS) * sizeof(Word));
            theirs[i] = at<Word>(source + (first + i * THREADS) * sizeof(Word));
        }
    for (int i = 0; i < WORDS; ++i)
        if (first + i * THREADS < count)
            at<Word>(target + (first + i * THREADS) * sizeof(Word)) = combined(ours[i], theirs[i], op, kind, sizeof(Word));
}

// Both are contiguous and real.
extern "C" __global__ void __launch_bounds__(THREADS)
    combine(u64 count, int op, int kind, int size, u64 target, u64 source) {
    if (size == 8) combine_words<u64>(count, op, kind, target, source);
    else if (size == 4) combine_words<u32>(count, op, kind, target, source);
    else if (size == 2) combine_words<u16>(count, op, kind, target, source);
    else combine_words<u8>(count, op, kind, target, source);
}
