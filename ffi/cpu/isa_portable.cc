#define ISA portable
#define ISA_LANES 4
#include "cpu/isa.inc"
