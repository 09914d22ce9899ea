"""Process-wide settings. `launch` applies them, and no import or other call does."""

import ctypes
import logging
import os

from common.console import say
from common.flags import with_flags
from onepan.errors import log


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(with_flags(record.getMessage()))


def print_library_notes() -> None:
    """Print what onepan/ logs, once however many ranks there are."""
    log.handlers, log.propagate = [_Say()], False
    log.setLevel(logging.INFO)


def quieten_libraries() -> None:
    """Silence the libraries, except for the first rank's warnings from transformers and its download bars."""
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    transformers.logging.disable_progress_bar()
    logging.getLogger("transformers.modeling_utils").addFilter(lambda record: "LOAD REPORT" not in record.getMessage())
    if os.environ.get("RANK", "0") != "0":
        transformers.logging.set_verbosity_error()
    elif not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
        enable_progress_bars()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # PEFT imports it
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # a save imports it


def _keep_freed_memory(up_to: int) -> None:
    """Stop glibc from returning blocks to the system, which every update would pay to fault in again."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages, which fault 512 times less
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, -1)
        mallopt(mmap_threshold, up_to)


def configure(gathers_layers: bool = False) -> None:
    """Apply every setting for a process that runs a model. `gathers_layers` says that its weights are sharded."""
    import torch

    from onepan import onednn

    print_library_notes()
    quieten_libraries()
    if torch.cuda.is_available():
        # SDPA would prefer cuDNN on an H100, which plans anew for every shape, and trees seldom repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return
    _keep_freed_memory(2**17 if gathers_layers else 2**28)  # gathered layers would pile up, to several times the model
    onednn.use_for_fp32()
    # Threaded scatter-adds would otherwise sum in any order, and a resumed run would drift.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
