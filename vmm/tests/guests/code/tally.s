# A guest that connects to the channel and adds up the bytes that it is sent. It keeps the sum in
# five kinds of place, and answers each byte with all five as 64-bit numbers.

.set RECEIVE_RING, 0x40000
.set SEND_RING, 0x41000
.set RECEIVED, 0x42000
.set PACKET, 0x43000
.set HEADER_SIZE, 44
.set SUMS, PACKET + HEADER_SIZE
.set SUMS_SIZE, 40
# A page that is all zeros, and so a hole in a snapshot, until the first byte is added.
.set SUM_IN_MEMORY, 0x180000
.set OP_REQUEST, 1
.set OP_DATA, 5
.set KERNEL_GS_BASE, 0xc0000102
.set CR4_SSE, 1 << 9

guest TALLY
    mov rax, cr4
    or eax, CR4_SSE
    mov cr4, rax
    call connect_channel
2:  mov edi, RECEIVE_RING
    call submit
    cmp word ptr [RECEIVED + 30], OP_DATA
    jne 2b
    movzx esi, byte ptr [RECEIVED + HEADER_SIZE]
    call add_to_sums
    mov edi, SEND_RING
    call submit
    jmp 2b

connect_channel:
    call set_up_interrupts
    mov eax, VSOCK_IRQ
    call route_interrupt
    mov ebx, VSOCK_WINDOW
    call negotiate
    mov edi, RECEIVE_RING
    descriptor 0, RECEIVED, (HEADER_SIZE+1), WRITABLE
    xor eax, eax
    call add_queue
    mov edi, SEND_RING
    descriptor 0, PACKET, (HEADER_SIZE+SUMS_SIZE), 0
    mov eax, 1
    call add_queue
    call start_device
    mov dword ptr [PACKET], 3               # From the guest
    mov dword ptr [PACKET + 8], 2           # to the host,
    mov dword ptr [PACKET + 20], 1          # at its port,
    mov word ptr [PACKET + 28], 1           # as a stream,
    mov dword ptr [PACKET + 36], 0x10000    # with this much credit.
    mov word ptr [PACKET + 30], OP_REQUEST
    call submit
    mov dword ptr [PACKET + 24], SUMS_SIZE
    mov word ptr [PACKET + 30], OP_DATA
    ret

add_to_sums:
    add r15, rsi
    mov [SUMS], r15

    add [SUM_IN_MEMORY], rsi
    mov rax, [SUM_IN_MEMORY]
    mov [SUMS + 8], rax

    mov ecx, KERNEL_GS_BASE
    rdmsr
    add eax, esi
    wrmsr
    mov [SUMS + 16], eax

    mov rax, dr0
    add rax, rsi
    mov dr0, rax
    mov [SUMS + 24], rax

    movups [SUMS + 32], xmm7
    add [SUMS + 32], rsi
    movups xmm7, [SUMS + 32]
    ret
