/* Emulates VDPBF16PS on a CPU that has AVX-512 without it. All other instructions of a kernel run on the hardware.
 * The CPU raises SIGILL at the instruction. The handler decodes it, changes the saved registers, and goes on after it.
 * Only the unmasked form of 512 bits is known. Any other illegal instruction ends the process. */

#define _GNU_SOURCE
#include <cpuid.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { LANES = 16, XMM_OFFSET = 160, PRESENT_OFFSET = 512 };
enum { XMM = 1, YMM_UPPER = 2, ZMM_UPPER = 6, LAST_16_ZMM = 7 }; /* the components of the state that XSAVE writes */

long emulated; /* counts the instructions */
static struct sigaction earlier;
static unsigned offsets[8], sizes[8];

static const int general[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

/* A component that is all zeros need not have been saved. */
static char *component(char *state, int number) {
    uint64_t *present = (uint64_t *)(state + PRESENT_OFFSET);
    if (!(*present >> number & 1)) memset(state + offsets[number], 0, sizes[number]);
    *present |= 1u << number;
    return state + offsets[number];
}

static uint32_t *lane_of(char *state, int vector, int lane) {
    if (vector >= 16) return (uint32_t *)component(state, LAST_16_ZMM) + (vector - 16) * 16 + lane;
    if (lane >= 8) return (uint32_t *)component(state, ZMM_UPPER) + vector * 8 + lane - 8;
    return (uint32_t *)component(state, lane >= 4 ? YMM_UPPER : XMM) + vector * 4 + lane % 4;
}

static float flushed(float value) { return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value; }

static float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return flushed(value);
}

/* Decodes a memory operand, and moves `code` past it. A displacement of one byte counts in `unit`s. */
static char *address_of(const uint8_t **code, const greg_t *registers, int modrm, int extensions, int unit) {
    int mode = modrm >> 6, base = modrm & 7, is_relative = mode == 0 && base == 5;
    greg_t address = 0;
    if (base == 4) {
        int sib = *(*code)++, index = (sib >> 3 & 7) | (extensions >> 3 & 8);
        if (index != 4) address = registers[general[index]] << (sib >> 6);
        base = sib & 7;
    }
    int has_base = mode != 0 || base != 5;
    if (has_base) address += registers[general[base | (extensions >> 2 & 8)]];
    if (mode == 1) address += (int8_t) * (*code)++ * unit;
    if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, *code, 4);
        address += displacement, *code += 4;
    }
    return (char *)(is_relative ? address + (greg_t)*code : address);
}

static void emulate(int signal, siginfo_t *information, void *context) {
    mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *start = (const uint8_t *)saved->gregs[REG_RIP], *code = start + 6;
    if (start[0] != 0x62 || (start[1] & 0x0F) != 2 || (start[2] & 0x87) != 6 || (start[3] & 0xE7) != 0x40) abort();
    if (start[4] != 0x52) abort();

    char *state = (char *)saved->fpregs;
    int extensions = ~start[1], modrm = start[5], broadcasts = start[3] & 0x10;
    int sums = (modrm >> 3 & 7) | (extensions >> 4 & 8) | (extensions & 16);
    int first = (~start[2] >> 3 & 15) | (~start[3] << 1 & 16), second = (modrm & 7) | (extensions >> 2 & 24);
    char *memory = modrm >> 6 == 3 ? 0 : address_of(&code, saved->gregs, modrm, extensions, broadcasts ? 4 : 64);
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t a = *lane_of(state, first, lane), b, *place = lane_of(state, sums, lane);
        memcpy(&b, memory ? memory + (broadcasts ? 0 : 4 * lane) : (char *)lane_of(state, second, lane), 4);
        float sum = flushed(fmaf(as_float(a & 0xFFFF0000), as_float(b & 0xFFFF0000), as_float(*place)));
        sum = flushed(fmaf(as_float(a << 16), as_float(b << 16), sum));
        memcpy(place, &sum, 4);
    }
    saved->gregs[REG_RIP] = (greg_t)code;
    __atomic_fetch_add(&emulated, 1, __ATOMIC_RELAXED);
}

void start(void) {
    unsigned unused;
    for (int number = YMM_UPPER; number <= LAST_16_ZMM; number++)
        __cpuid_count(0xD, number, sizes[number], offsets[number], unused, unused);
    offsets[XMM] = XMM_OFFSET, sizes[XMM] = 256;
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, &earlier);
}

void stop(void) { sigaction(SIGILL, &earlier, 0); }
