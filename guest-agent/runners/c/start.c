/* Linked into every C and C++ program. */
#include <stdio.h>

/* As at a terminal, so that the lines printed before a crash or a timeout are not lost. */
__attribute__((constructor(101))) static void buffer_by_line(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
}
