# A virtio-mmio driver. rbx is the device's window and rdi a ring, whose one chain starts at
# descriptor 0.

.set VSOCK_WINDOW, 0xd0000000
.set VSOCK_IRQ, 5
.set DISK_WINDOW, 0xd0001000
.set DISK_IRQ, 6

.set AVAILABLE, 0x100
.set USED, 0x200
.set NEXT, 1
.set WRITABLE, 2

.macro descriptor index, address, size, flags, next=0
    mov qword ptr [rdi + \index * 16], \address
    mov dword ptr [rdi + \index * 16 + 8], \size
    mov word ptr [rdi + \index * 16 + 12], \flags
    mov word ptr [rdi + \index * 16 + 14], \next
.endm

# Accepts VIRTIO_F_VERSION_1 and nothing else.
negotiate:
    mov dword ptr [rbx + 0x70], 1
    mov dword ptr [rbx + 0x70], 3
    mov dword ptr [rbx + 0x24], 1
    mov dword ptr [rbx + 0x20], 1
    mov dword ptr [rbx + 0x70], 11
    ret

# Makes the ring queue number eax.
add_queue:
    mov [rbx + 0x30], eax
    mov dword ptr [rbx + 0x38], 8
    mov [rbx + 0x80], edi
    lea eax, [rdi + AVAILABLE]
    mov [rbx + 0x90], eax
    lea eax, [rdi + USED]
    mov [rbx + 0xa0], eax
    mov dword ptr [rbx + 0x44], 1
    ret

start_device:
    mov dword ptr [rbx + 0x70], 15
    ret

# Offers the chain and sleeps until it is used. It sleeps at least once, so a lost interrupt shows.
submit:
    inc word ptr [rdi + AVAILABLE + 2]
    mov dword ptr [rbx + 0x50], 0
2:  call await_interrupt
    mov dword ptr [rbx + 0x64], 1
    mov ax, [rdi + USED + 2]
    cmp ax, [rdi + AVAILABLE + 2]
    jne 2b
    ret
