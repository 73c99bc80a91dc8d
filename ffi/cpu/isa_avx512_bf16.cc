#define ISA avx512_bf16
#define ISA_LANES 16
#define ISA_HAS_DOT_PRODUCTS
#define ISA_TARGET \
  "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,avx512vbmi"
#include "cpu/isa.inc"
