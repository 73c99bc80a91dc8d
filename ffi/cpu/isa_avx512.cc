#define ISA avx512
#define ISA_LANES 16
#define ISA_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#include "cpu/isa.inc"
