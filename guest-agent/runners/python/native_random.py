"""Renews generators in machine code, where Python would come too late.

A handler in Python waits for the main thread, and meanwhile another thread can draw. A native one
runs on each thread before that thread's next instruction. The images have no compiler.
"""

from __future__ import annotations

import sys
from posix import register_at_fork, sched_yield

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SIGURG = sys.modules["_signal"].SIGURG
PAGE, WORD = 4096, 8
READ_WRITE, READ_EXECUTE, PRIVATE_ANONYMOUS = 3, 5, 0x22

# The page after the code holds these words. Each slot has the address of a Mersenne Twister's
# state or 0, and the address and the value of a word that must not have changed.
RUNNING, NEXT_HANDLER, SLOTS = 0, 1, 2
SLOT_COUNT = 32
RAND_METHOD = SLOTS + 3 * SLOT_COUNT

# fmt: off
HANDLER = bytes.fromhex(
    "4c8d15f90f0000"  #        lea   r10, [the next page]
    "f049ff02"        #        lock inc qword [r10]          RUNNING
    "4d8d4210"        #        lea   r8, [r10 + 16]          SLOTS
    "41b920000000"    #        mov   r9d, 32                 SLOT_COUNT
    "498b38"          # slot:  mov   rdi, [r8]
    "4885ff"          #        test  rdi, rdi
    "741b"            #        jz    next
    "498b4008"        #        mov   rax, [r8 + 8]
    "488b00"          #        mov   rax, [rax]
    "493b4010"        #        cmp   rax, [r8 + 16]
    "750e"            #        jne   next
    "bec0090000"      #        mov   esi, 624 * 4
    "31d2"            #        xor   edx, edx
    "b83e010000"      #        mov   eax, SYS_getrandom
    "0f05"            #        syscall
    "4983c018"        # next:  add   r8, 24
    "41ffc9"          #        dec   r9d
    "75d4"            #        jnz   slot
    "f049ff0a"        #        lock dec qword [r10]
    "bf17000000"      #        mov   edi, SIGURG
    "41ff6208"        #        jmp   [r10 + 8]               NEXT_HANDLER
)
# int fill(unsigned char *buffer, int length), which returns 1 for success.
FILL = bytes.fromhex(
    "4863f6"          #        movsxd rsi, esi
    "4885f6"          # more:  test  rsi, rsi
    "7e1d"            #        jle   SUCCEED
    "31d2"            #        xor   edx, edx
    "b83e010000"      #        mov   eax, SYS_getrandom
    "0f05"            #        syscall
    "4883f8fc"        #        cmp   rax, -EINTR
    "74ec"            #        je    more
    "4801c7"          #        add   rdi, rax
    "4829c6"          #        sub   rsi, rax
    "4885c0"          #        test  rax, rax
    "79e1"            #        jns   more
    "31c0"            #        xor   eax, eax
    "c3"              #        ret
)
SUCCEED = bytes.fromhex(
    "b801000000"      #        mov   eax, 1
    "c3"              #        ret
)
# fmt: on


class NativeRandom:
    def __init__(self, ctypes: Any) -> None:
        self.ctypes = ctypes
        library, pointer, size = (
            ctypes.PyDLL(None, use_errno=True),
            ctypes.c_void_p,
            ctypes.c_size_t,
        )
        library.mmap.restype, library.PyOS_getsig.restype = ctypes.c_ssize_t, size
        # It is never unmapped, since OpenSSL uses it until the process ends.
        self.code = library.mmap(None, size(2 * PAGE), READ_WRITE, PRIVATE_ANONYMOUS, -1, size(0))
        if self.code == -1:
            raise MemoryError
        code = HANDLER + FILL + SUCCEED
        ctypes.memmove(self.code, code, len(code))
        if library.mprotect(pointer(self.code), size(PAGE), READ_EXECUTE):
            raise OSError(ctypes.get_errno(), "cannot make the handler of SIGURG executable")
        self.words = (size * (PAGE // WORD)).from_address(self.code + PAGE)
        self.free = [SLOTS + 3 * it for it in range(SLOT_COUNT)]
        self.slots: dict[int, int] = {}
        register_at_fork(after_in_child=lambda: self.words.__setitem__(RUNNING, 0))
        self.words[NEXT_HANDLER] = library.PyOS_getsig(SIGURG)
        # 0 and 1 are SIG_DFL and SIG_IGN, which the program has asked for.
        if self.words[NEXT_HANDLER] > 1:
            library.PyOS_setsig(SIGURG, pointer(self.code))

    def add(self, key: int, state: int, unchanged: int) -> None:
        """Has the handler fill `state`, for as long as the word at `unchanged` keeps its value."""
        try:
            slot = self.slots[key] = self.free.pop()
        except IndexError:
            # The handler in Python still renews it.
            return
        self.words[slot + 1] = unchanged
        self.words[slot + 2] = self.ctypes.c_size_t.from_address(unchanged).value
        self.words[slot] = state

    def remove(self, key: int) -> None:
        """Once it returns, no handler will write to that state."""
        if slot := self.slots.pop(key, None):
            self.words[slot] = 0
            while self.words[RUNNING]:
                sched_yield()
            self.free.append(slot)

    def add_numpy(self, key: int, generator: Any) -> None:
        """Seeding it drops its seed sequence, and the handler then leaves it alone."""
        count = type(generator).__basicsize__ // WORD
        fields = list((self.ctypes.c_size_t * count).from_address(id(generator)))
        sequence = id(generator) + WORD * fields.index(id(generator._seed_seq))
        self.add(key, numpy_state_address(self.ctypes, generator), sequence)

    def replace_openssl_generator(self, ssl: Any) -> None:
        """OpenSSL then asks the kernel each time, and has no state for copies to share."""
        fill = self.code + len(HANDLER)
        succeed = fill + len(FILL)
        # seed, bytes, cleanup, add, pseudorand and status
        self.words[RAND_METHOD : RAND_METHOD + 6] = succeed, fill, 0, succeed, fill, succeed
        method = self.ctypes.c_void_p(self.code + PAGE + WORD * RAND_METHOD)
        self.ctypes.PyDLL(getattr(ssl, "__file__", None)).RAND_set_rand_method(method)


def numpy_state_address(ctypes: Any, generator: Any) -> int:
    """Where a bit generator has its state. A Mersenne Twister's begins with its 624 words."""
    open_capsule = ctypes.PyDLL(None).PyCapsule_GetPointer
    open_capsule.restype = ctypes.POINTER(ctypes.c_size_t)
    return int(open_capsule(ctypes.py_object(generator.capsule), b"BitGenerator")[0])
