"""The most memory that a stretch of code adds: of the GPU if there is one, and otherwise of this process."""

import ctypes
import gc
from pathlib import Path

import torch


def _status(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def _return_freed_memory() -> None:
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(trim_threshold, 2**16)
    libc.mallopt(mmap_threshold, 2**16)
    libc.malloc_trim(0)


class Peak:
    """Counts from what is in use when it is made. From then on, freed tensors go straight back to the system."""

    def __init__(self, on_host: bool = False) -> None:
        self.on_gpu = torch.cuda.is_available() and not on_host
        gc.collect()
        _return_freed_memory()
        self.start = torch.cuda.memory_allocated() if self.on_gpu else _status("VmRSS")
        self.forget()

    def forget(self) -> None:
        """Leave the peaks so far out."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            _return_freed_memory()  # an engine may have changed that
            Path("/proc/self/clear_refs").write_text("5")

    def megabytes(self) -> float:
        return ((torch.cuda.max_memory_allocated() if self.on_gpu else _status("VmHWM")) - self.start) / 2**20
