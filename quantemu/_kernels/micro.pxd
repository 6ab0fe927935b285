# The C side: kernels.h, fpmode.h and prefetch.h.
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t


cdef extern from "kernels.h" nogil:
    enum:
        MR
        CACHE_LINE
        PANEL
        BLOCK
        FLOAT_KC
        KC_BLOCKS
        MAX_KC
        SAFE_K
        MX_RUN

    ctypedef struct Matrix:
        const uint8_t *data
        int64_t start, outer_stride, inner_stride, block, block_stride
        int bits, k_is_inner, is_nibble, is_int4

    ctypedef struct Array:
        char *data
        ptrdiff_t stride[4]

    ctypedef struct RowSums:
        pass

    ctypedef enum AccumulationKind:
        ACCUMULATE_SUM, ACCUMULATE_BLOCK, ACCUMULATE_OFFSET, ACCUMULATE_CHAIN

    ctypedef struct Accumulation:
        AccumulationKind kind
        int first, saturate, wide, in_range
        float row_scales[MR]
        const float *scales
        const float *offsets
        const int32_t *shifts

    ctypedef struct GemvRows:
        const char *packed
        const RowSums *sums
        int count, length
        int64_t k, whole_k

    ctypedef enum Accumulator:
        TRUNCATING, FP32_SUM, ROUNDED

    ctypedef struct CodeTable:
        pass

    ctypedef struct Cube:
        Accumulator accumulator
        int bits
        const CodeTable *a
        const CodeTable *b

    ctypedef struct PackedRow:
        pass

    ctypedef enum Operands:
        INT8_OPERANDS, INT4_OPERANDS, FP8_OPERANDS, FP4_OPERANDS

    ctypedef struct GemmShape:
        Operands operands
        int is_whole
        int64_t segment
        const Cube *cube
        const Matrix *a
        const Matrix *b
        int64_t first_row, rows, k

    ctypedef struct IntegerFunctions:
        int width
        void (*pack_a)(const Matrix *, int64_t, int64_t, int, int, int, char *, RowSums *, ptrdiff_t) noexcept nogil
        void (*pack_b)(const Matrix *, int64_t, int, int64_t, int, void *) noexcept nogil
        void (*tile)(
            const char *, int, const RowSums *, int, const void *, int, int, int, const Accumulation *,
            void *) noexcept nogil
        void (*gemv)(const GemvRows *, const Matrix *, int64_t, int, int32_t *, ptrdiff_t) noexcept nogil

    ctypedef struct FloatFunctions:
        void (*pack_a)(const Cube *, int, PackedRow *) noexcept nogil

    ctypedef struct GemmKernel:
        const char *name
        int (*applies)(const GemmShape *) noexcept nogil
        int (*pays)(const GemmShape *) noexcept nogil
        int mr, nr, kc, span_rows
        size_t panel_size
        IntegerFunctions integer
        FloatFunctions floats

    ctypedef enum Op:
        MULTIPLY, DIVIDE, GATE

    ctypedef struct Step:
        Op op
        Array values, factor
        int64_t tile_rows, tile_columns

    ctypedef enum Encoding:
        FLOAT32, FLOAT16, BFLOAT16, INTEGER, SMALL_FLOAT, BY_TABLE, REQUANTIZED, RAW

    ctypedef enum Rounding:
        NEAREST_EVEN

    ctypedef struct Store:
        Encoding encoding
        Rounding rounding
        int bits, nan_to_zero, saturate, fraction_bits, min_exponent
        float lowest, largest, nan
        const uint8_t *table
        const int32_t *offsets
        const int32_t *is_signed

    ctypedef enum ScaleRule:
        pass

    ctypedef struct MxRule:
        ScaleRule rule
        int emax, subnormal_carry, carry, truncate_amax
        float inverse_limit, lowest_amax, flush_below

    ctypedef struct Source:
        const char *data
        ptrdiff_t row_stride, column_stride
        int width
        Encoding encoding
        const float *values

    ctypedef enum Repacking:
        SAME_WIDTH
        PACK_NIBBLES
        UNPACK_NIBBLES

    ctypedef struct Prefetch:
        pass

    ctypedef struct Kernels:
        const char *name
        const GemmKernel **gemm

        void (*accumulate_chain)(const int32_t *, int, const Accumulation *, float *) noexcept nogil
        void (*add_to_corrections)(const int32_t *, const float *, double *) noexcept nogil
        void (*join_halves)(float *, int, const float *) noexcept nogil
        void (*finish_integers)(void *, int, const int32_t *, const int32_t *, int) noexcept nogil

        void (*read_float_row)(const Matrix *, int64_t, int64_t, int, const uint8_t *, PackedRow *) noexcept nogil
        void (*fetch_float_panel)(const Matrix *, int64_t, int, int64_t, int, void *) noexcept nogil
        void (*rescale_weights)(const CodeTable *, const float *, Encoding, int, void *) noexcept nogil
        void (*fetch_panel_scales)(const char *, const Array *, int, int, void *) noexcept nogil
        void (*pack_float_panel)(const GemmKernel *, const Cube *, int, Prefetch *, void *) noexcept nogil
        int (*float_tiles)(
            const GemmKernel *, const Cube *, const PackedRow *, int, void *, int, int, int, float *) noexcept nogil
        void (*accumulate_block)(const float *, int, const float *, float *) noexcept nogil

        void (*gather)(const Source *, int, int64_t, char *, ptrdiff_t) noexcept nogil
        void (*copy_rows)(Repacking, const char *, ptrdiff_t, int, int, char *, ptrdiff_t) noexcept nogil
        void (*load_tile)(const Source *, int, int, float *) noexcept nogil
        void (*apply_step)(const Step *, int64_t, int64_t, int64_t, int, int, float *) noexcept nogil
        void (*store_tile)(const Store *, const float *, int, int, char *, ptrdiff_t) noexcept nogil
        void (*widen_extremes)(const float *, int, int32_t *) noexcept nogil
        void (*mx_scale_run)(const MxRule *, Rounding, float *, int, int, uint8_t *) noexcept nogil
        void (*mx_quantize_columns)(
            const MxRule *, const Store *, const Source *, int, int, char *, ptrdiff_t, uint8_t *) noexcept nogil

        double (*peak_loop)(int, int64_t) noexcept nogil

    const Kernels *quantemu_usable_path(int)


cdef extern from "fpmode.h" nogil:
    enum:
        IEEE_MODE
        TRUNCATING_MODE

    uint64_t get_fp_mode()
    void set_fp_mode(uint64_t)


cdef extern from "prefetch.h" nogil:
    void plan_prefetch(Prefetch *, const Matrix *, int64_t, int, int64_t, int64_t, int)
    void prefetch_some(Prefetch *)


cdef inline int64_t ceil_div(int64_t value, int64_t step) noexcept nogil:
    return (value + step - 1) // step


cdef inline int64_t round_up(int64_t value, int64_t step) noexcept nogil:
    return ceil_div(value, step) * step


cdef inline char *element(const Array *array, int64_t i, int64_t j, int64_t k) noexcept nogil:
    return array.data + i * array.stride[0] + j * array.stride[1] + k * array.stride[2]
