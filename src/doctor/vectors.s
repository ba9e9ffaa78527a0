# A whole ELF kernel that computes in every vector register, and never loads one a second time.
# After each step it compares them with a scalar count. It prints a letter for the kind of registers
# if they are right, and otherwise "!". With a zero in the initramfs it keeps to SSE, and only holds
# the values, which is all that a software KVM can emulate.

.set LOAD_ADDRESS, 0x100000
.set FIRST_VALUES, 0x30000
.set SAVED_VALUES, 0x31000
.set ONES, 0x32000
.set UART, 0x3f8

.pushsection .rodata.vector_guest, "a"
.globl VECTOR_GUEST
VECTOR_GUEST:
    .byte 0x7f, 69, 76, 70, 2, 1, 1
    .zero 9
    .short 2, 62                        # An executable for x86-64.
    .long 1
    .quad LOAD_ADDRESS + .Lentry - VECTOR_GUEST, 64, 0
    .long 0
    .short 64, 56, 1, 0, 0, 0
    .long 1, 7                          # One loadable segment: this file.
    .quad 0, LOAD_ADDRESS, LOAD_ADDRESS, {size}, {size}, 1

.macro each_register operation, count
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    .if \n < \count
    \operation \n
    .endif
    .endr
.endm

.macro load_xmm n
    movdqu xmm\n, [FIRST_VALUES + 16 * \n]
.endm
.macro step_xmm n
    movdqu [SAVED_VALUES + 16 * \n], xmm\n
.endm
.macro load_ymm n
    vmovdqu ymm\n, [FIRST_VALUES + 32 * \n]
.endm
.macro step_ymm n
    vpaddd ymm\n, ymm\n, [ONES]
    vmovdqu [SAVED_VALUES + 32 * \n], ymm\n
.endm
.macro load_zmm n
    vmovdqu32 zmm\n, [FIRST_VALUES + 64 * \n]
.endm
# If the mask register were lost, this would add nothing.
.macro step_zmm n
    vpaddd zmm\n {{k7}}, zmm\n, [ONES]
    vmovdqu32 [SAVED_VALUES + 64 * \n], zmm\n
.endm

.macro compute kind, count, bytes, increment, letter
    each_register load_\kind, \count
2:  each_register step_\kind, \count
    add ebp, \increment
    mov ecx, \count * \bytes
    mov bl, \letter
    call .Lcompare
    jmp 2b
.endm

.Lentry:
    mov ecx, 2048
    mov eax, 0x9e3779b9
2:  mov [rcx + FIRST_VALUES - 4], eax
    mov dword ptr [rcx + ONES - 4], 1
    add eax, 0x9e3779b9
    sub ecx, 4
    jnz 2b
    xor ebp, ebp
    mov rax, cr4
    or eax, 1 << 9                      # OSFXSR
    mov cr4, rax
    mov esi, [rsi + 0x218]
    cmp byte ptr [rsi], 0
    je .Lsse

    mov eax, 7
    xor ecx, ecx
    cpuid
    bt ebx, 5                           # AVX2
    jnc .Lsse
    mov rax, cr4
    or eax, 1 << 18                     # OSXSAVE
    mov cr4, rax
    mov eax, 0xd
    xor ecx, ecx
    cpuid
    and eax, 0xe7                       # x87, SSE, AVX, and the three parts of AVX-512.
    mov edi, eax
    xor ecx, ecx
    xor edx, edx
    xsetbv
    mov eax, 0xd
    cpuid
    cmp ebx, 576                        # The size is still that of SSE if KVM did not notice.
    jbe .Lsse
    cmp edi, 0xe7
    jne .Lavx2
    kxnorw k7, k7, k7
    compute zmm, 32, 64, 1, 122
.Lavx2:
    compute ymm, 16, 32, 1, 121
.Lsse:
    compute xmm, 16, 16, 0, 120

# Each word of the first ecx bytes must have grown by ebp.
.Lcompare:
    mov eax, [rcx + FIRST_VALUES - 4]
    add eax, ebp
    cmp eax, [rcx + SAVED_VALUES - 4]
    je 2f
    mov bl, 33
2:  sub ecx, 4
    jnz .Lcompare
    mov al, bl
    mov dx, UART
    out dx, al
    ret

.org VECTOR_GUEST + {size}
.popsection
