# Guests that print 1, 2, 3 and so on without rest, so that a pause finds them anywhere.
# A clone halts after a few lines, before the console can drop its first.

.set CLONE_LINES, 20
.set QUESTION, 0x1000
.set ANSWER, 0x1004

guest COUNT
    call mark_original
2:  inc r15d
    mov edi, r15d
    call print_count
    jmp 2b

# The count lives in a register of the second vCPU, which adds one whenever the first asks.
guest COUNT_ON_SECOND_VCPU
    call mark_original
    lea rsi, [rip + 4f]
    call start_second_vcpu
2:  mov byte ptr [QUESTION], 1
3:  cmp byte ptr [QUESTION], 0
    jne 3b
    mov edi, [ANSWER]
    call print_count
    jmp 2b
.code16
4:  cmp byte ptr [QUESTION], 0
    je 4b
    inc esi
    mov [ANSWER], esi
    mov byte ptr [QUESTION], 0
    jmp 4b
.code64

print_count:
    call print_number
    call test_original
    je 2f
    inc r14d
    cmp r14d, CLONE_LINES
    je HALT
2:  ret
