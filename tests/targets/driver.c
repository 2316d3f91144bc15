/* Runs one kernel: reads an image of its memory from standard input, and writes it back afterwards.
 * There is no C library, so a kernel that needs any symbol fails to link.
 * The image starts with its size, the frame's offset, the number of tasks, and the offsets of the words that hold
 * pointers, ended by 0. TASK and CLAIM, which are places in the frame, come from the command line. */

extern void kernel(long *frame);

static long image[8 << 20] __attribute__((aligned(4096)));

static void claim(long *frame) { frame[TASK] = frame[TASK] + 1 < image[2] ? frame[TASK] + 1 : -1; }

#if defined(__aarch64__)
enum { READ = 63, WRITE = 64, EXIT = 93 };
static long system_call(long number, long a, long b, long c) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
}
#else
enum { READ = 0, WRITE = 1, EXIT = 60 };
static long system_call(long number, long a, long b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}
__attribute__((force_align_arg_pointer))
#endif
void _start(void) {
    char *bytes = (char *)image;
    long size = 0, moved;
    while ((moved = system_call(READ, 0, (long)(bytes + size), sizeof image - size)) > 0) size += moved;
    if (size != image[0]) system_call(EXIT, 2, 0, 0);
    for (long *offset = image + 3; *offset; offset++) *(long *)(bytes + *offset) += (long)bytes;
    long *frame = (long *)(bytes + image[1]);
    frame[CLAIM] = (long)claim;
    kernel(frame);
    for (long done = 0; done < size; done += moved)
        if ((moved = system_call(WRITE, 1, (long)(bytes + done), size - done)) <= 0) system_call(EXIT, 3, 0, 0);
    system_call(EXIT, 0, 0, 0);
}
