# Guests that use, or abuse, the first disk.

.set DISK_RING, 0x40000
.set REQUEST, 0x41000
.set SECTOR, 0x42000
.set STATUS, 0x43000

# Leaves a request for sector 2 in the ring, not yet offered.
set_up_disk:
    call set_up_interrupts
    mov eax, DISK_IRQ
    call route_interrupt
    mov ebx, DISK_WINDOW
    mov edi, DISK_RING
    call negotiate
    xor eax, eax
    call add_queue
    mov qword ptr [REQUEST + 8], 2
    mov byte ptr [STATUS], 0xff
    descriptor 0, REQUEST, 16, NEXT, 1
    descriptor 1, SECTOR, 512, (NEXT+WRITABLE), 2
    descriptor 2, STATUS, 1, WRITABLE
    jmp start_device

# Prints the disk's size in sectors, the request's status and the sector.
guest READ_DISK
    call set_up_disk
read_and_print:
    call submit
    mov edi, [rbx + 0x100]
    call print_number
    movzx edi, byte ptr [STATUS]
    call print_number
    mov esi, SECTOR
    mov ecx, 512
    call print_bytes
    jmp HALT

# The original reads sector 0, so that the clone has to carry on in a ring that was used.
guest READ_DISK_IN_CLONE
    call mark_original
    call set_up_disk
    mov qword ptr [REQUEST + 8], 0
    call submit
    mov qword ptr [REQUEST + 8], 2
    mov al, 46
    call print_al
2:  call test_original
    je 2b
    jmp read_and_print

guest LOOP_A_CHAIN
    call set_up_disk
    descriptor 2, STATUS, 1, (NEXT+WRITABLE), 1
    jmp read_and_print

guest READ_PAST_MEMORY
    call set_up_disk
    descriptor 1, 0x7fff0000, 512, (NEXT+WRITABLE), 2
    jmp read_and_print

guest OVERRUN_THE_RING
    call set_up_disk
    mov word ptr [rdi + AVAILABLE + 2], 1000
    jmp read_and_print
