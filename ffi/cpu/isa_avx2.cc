#define ISA avx2
#define ISA_LANES 8
#define ISA_TARGET "avx2,fma,f16c"
#include "cpu/isa.inc"
