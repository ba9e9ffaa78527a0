# What all guests share: the UART, interrupts and the second vCPU.
# They keep to instructions that a software KVM can emulate.

.set UART, 0x3f8
.set UART_SCRATCH, 0x3ff
.set IOAPIC, 0xfec00000
.set LOCAL_APIC, 0xfee00000
.set VECTOR, 0x30

.set SECOND_VCPU_CODE, 0x10000
.set DEVICE_PAGE_TABLE, 0x30000
.set IDT, 0x31000

.macro guest name
    .globl \name
\name:
.endm

print_al:
    mov dx, UART
    out dx, al
    ret

# Prints ecx bytes from rsi.
print_bytes:
    mov al, [rsi]
    call print_al
    inc rsi
    dec ecx
    jnz print_bytes
    ret

# Prints edi as eight hexadecimal digits, and a newline.
print_number:
    mov ecx, 8
2:  rol edi, 4
    mov eax, edi
    and al, 15
    cmp al, 10
    jb 3f
    add al, 39
3:  add al, 48
    call print_al
    dec ecx
    jnz 2b
    mov al, 10
    jmp print_al

# A snapshot does not hold the UART, so only the original finds this mark again.
mark_original:
    mov dx, UART_SCRATCH
    mov al, 1
    out dx, al
    ret

# Sets the zero flag in the original.
test_original:
    mov dx, UART_SCRATCH
    in al, dx
    cmp al, 1
    ret

# The boot page tables end at 1 GiB. This maps the fourth, where the devices are.
map_devices:
    mov edi, DEVICE_PAGE_TABLE
    mov eax, 0xc0000083
2:  mov [rdi], eax
    add edi, 8
    add eax, 0x200000
    jnc 2b
    mov rax, cr3
    mov rdi, [rax]
    and rdi, -4096
    mov qword ptr [rdi + 24], DEVICE_PAGE_TABLE + 3
    mov cr3, rax
    ret

set_up_interrupts:
    call map_devices
    mov edi, IDT + VECTOR * 16
    lea rax, [rip + wake_up]
    mov [rdi], ax
    mov dword ptr [rdi + 2], 0x8e000010
    shr eax, 16
    mov [rdi + 6], ax
    lidt [rip + idt_pointer]
    mov eax, LOCAL_APIC
    mov dword ptr [rax + 0xf0], 0x1ff
    ret
idt_pointer:
    .short 0xfff
    .quad IDT

# Unmasks the IOAPIC's pin eax.
route_interrupt:
    mov edx, IOAPIC
    lea eax, [rax * 2 + 0x10]
    mov [rdx], eax
    mov dword ptr [rdx + 0x10], VECTOR
    ret

# Interrupts are on only here, so the handler can simply return to the caller.
await_interrupt:
    sti
    hlt
    jmp await_interrupt
wake_up:
    mov rsp, [rsp + 24]
    mov eax, LOCAL_APIC
    mov dword ptr [rax + 0xb0], 0
    ret

# Starts vCPU 1 in real mode, on a copy of the 64 bytes at rsi.
start_second_vcpu:
    mov edi, SECOND_VCPU_CODE
    mov ecx, 64
    rep movsb
    call set_up_interrupts
    mov eax, LOCAL_APIC
    mov dword ptr [rax + 0x310], 1 << 24
    mov dword ptr [rax + 0x300], 0x4500
    mov dword ptr [rax + 0x300], 0x4600 + (SECOND_VCPU_CODE >> 12)
    ret
