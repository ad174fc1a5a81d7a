/* The PTX instructions that take more than one C expression. */

#define HELPER static inline

/* Counts a backward branch. */
#define BURN(line) if (--t->fuel < 0) t->fail(t, "runaway kernel: its loops do not end", line)

HELPER f64 f64_from(u64 bits) { return (Register){.u64 = bits}.f64; }
HELPER f32 f32_from(u32 bits) { return (Register){.u32 = bits}.f32; }
HELPER u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

/* Shifts clamp their count. `value` has been extended to 64 bits. */
HELPER u64 shift_left(u64 value, u32 count) { return count > 63 ? 0 : value << count; }
HELPER u64 shift_right_u(u64 value, u32 count) { return count > 63 ? 0 : value >> count; }
HELPER s64 shift_right_s(s64 value, u32 count) { return value >> (count > 63 ? 63 : count); }

/* A GPU gives an unspecified value for a zero divisor, so no correct kernel has one. */
HELPER s128 divisor(Thread *t, s128 value, int line) {
    if (!value) t->fail(t, "integer division by zero", line);
    return value;
}

/* The lane that a shuffle reads. `clamp` could split the warp into segments, which no kernel does. */
HELPER u32 whole_warp_lane(Thread *t, u32 lane, u32 clamp, int line) {
    if (clamp != 31) t->fail(t, "the emulated device shuffles only within whole warps", line);
    return lane & 31;
}

HELPER u64 add_carry(Thread *t, u64 a, u64 b, u32 carry, int bits) {
    u128 sum = (u128)(a & low_bits(bits)) + (b & low_bits(bits)) + carry;
    t->carry = sum >> bits;
    return sum;
}

HELPER u64 subtract_borrow(Thread *t, u64 a, u64 b, u32 borrow, int bits) {
    t->carry = (a & low_bits(bits)) < (u128)(b & low_bits(bits)) + borrow;
    return a - b - borrow;
}

HELPER u32 leading_zeros(u64 value, int bits) { return value ? __builtin_clzll(value) - (64 - bits) : bits; }

/* bfind: the highest bit that differs from the sign, or all ones. */
HELPER u32 highest_bit(s128 value, int bits, int as_shift) {
    u64 rest = value < 0 ? ~value : value;
    return !rest ? ~0u : as_shift ? leading_zeros(rest, bits) : 63 - __builtin_clzll(rest);
}

HELPER u64 reverse_bits(u64 value, int bits) {
    u64 reversed = 0;
    for (int bit = 0; bit < bits; bit++) reversed = reversed << 1 | (value >> bit & 1);
    return reversed;
}

HELPER u64 extract_field(s128 value, u8 first, u8 length, int is_signed) {
    u64 field = value >> (first > 64 ? 64 : first) & low_bits(length);
    int negative = is_signed && length && field >> (length > 64 ? 63 : length - 1) & 1;
    return negative ? field | ~low_bits(length) : field;
}

HELPER u64 insert_field(u64 field, u64 into, u8 first, u8 length) {
    u64 mask = shift_left(low_bits(length), first);
    return (into & ~mask) | (shift_left(field, first) & mask);
}

HELPER u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int at = 0; at < 4; at++, selectors >>= 4) {
        u8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? (s8)byte >> 7 : byte) << 8 * at;
    }
    return result;
}

HELPER u32 logic3(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

/* A NaN loses to a number, and -0.0 is below 0.0. */
HELPER f64 smaller(f64 a, f64 b) { return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a; }
HELPER f64 larger(f64 a, f64 b) { return a != a || b > a || (a == b && __builtin_signbit(a)) ? b : a; }

HELPER f64 saturate(f64 value) { return value > 1 ? 1 : value > 0 ? value : 0; }
HELPER f32 flush_f32(f32 value) { return __builtin_fabsf(value) < 0x1p-126f ? value * 0 : value; }
HELPER f64 flush_f64(f64 value) { return __builtin_fabs(value) < 0x1p-1022 ? value * 0 : value; }

/* The rough f64 instructions read and write the upper 32 bits alone. */
HELPER f64 upper_half(f64 value) { return f64_from((Register){.f64 = value}.u64 & ~0xFFFFFFFFull); }

/* `whole` has been rounded. The conversion saturates. */
HELPER u64 to_integer(f64 whole, int bits, int is_signed, int source_bits) {
    if (whole != whole) return bits == 64 || source_bits == 64 ? (is_signed ? ~0ull : 1ull) << (bits - 1) : 0;
    f64 past = (u128)1 << (bits - is_signed);
    if (whole >= past) return low_bits(bits - is_signed);
    if (!is_signed) return whole > 0 ? (u64)whole : 0;
    return whole <= -past ? ~low_bits(bits - 1) : (u64)(s64)whole;
}
