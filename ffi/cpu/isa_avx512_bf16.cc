#define ISA avx512_bf16
#define ISA_LANES 16
#define ISA_HAS_BF16_DOT
#define ISA_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#include "cpu/isa.inc"
