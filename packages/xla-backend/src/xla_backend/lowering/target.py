"""What a program is lowered for."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
import torch
from jax import lax

# The release of jaxlib whose XLA is as old as that of torch_xla 2.9.
_TORCH_XLA_RELEASE = (0, 7)
_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")


@functools.cache
def processor_features() -> frozenset[str]:
    """As Linux lists them, for x86 and for Arm. Elsewhere none is assumed."""
    info = Path("/proc/cpuinfo")
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text() if info.exists() else "", re.MULTILINE)
    return frozenset(listed[1].split() if listed else ())


@dataclass(frozen=True)
class Target:
    platform: str = "cpu"
    """Either "cpu", "cuda", or the name of another accelerator."""
    # On the CPU the default is already full precision, and asking for more selects a far slower matrix-vector kernel.
    matmul_precision: lax.Precision = lax.Precision.DEFAULT
    conv_precision: lax.Precision = lax.Precision.DEFAULT
    is_tuned: bool = True
    """False for another compiler, which gets each operator in its plainest form."""
    has_fast_bfloat16: bool = True
    """False where products in bfloat16 are emulated, and slower than those in float32."""
    has_only_avx2: bool = False
    multiplies_by_eigen: bool = False
    """Whether XLA gives this program's products to Eigen, and not to YNNPACK."""
    in_torch_xla: bool = False
    """Whether torch_xla's XLA compiles it. That one is older than jaxlib's, and has no LAPACK."""

    @classmethod
    def for_cpu(cls) -> Self:
        features = processor_features()
        has_only_avx2 = "avx2" in features and "avx512f" not in features
        return cls(has_fast_bfloat16=not features.isdisjoint(_BFLOAT16_FEATURES), has_only_avx2=has_only_avx2)

    @classmethod
    def for_cuda(cls, *, is_tuned: bool = True) -> Self:
        """XLA's default for float32 on a GPU is TF32, which torch uses only where its settings say so."""
        settings = (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
        matmul, conv = (lax.Precision.DEFAULT if setting == "tf32" else lax.Precision.HIGHEST for setting in settings)
        return cls("cuda", matmul, conv, is_tuned)

    @property
    def on_cpu(self) -> bool:
        return self.is_tuned and self.platform == "cpu"

    @property
    def xla_release(self) -> tuple[int, ...]:
        return _TORCH_XLA_RELEASE if self.in_torch_xla else jax.__version_info__

    @property
    def has_64_bits(self) -> bool:
        """Other accelerators emulate 64-bit arithmetic, and get it only where the user's tensors have it."""
        return self.platform in ("cpu", "cuda")


@dataclass(frozen=True)
class CudaTarget(Target):
    fuses_attention: bool = False
    is_deterministic: bool = False

    @classmethod
    def current(cls, has_fused_attention: bool) -> Self:
        """What torch's settings ask for now."""
        base, is_deterministic = Target.for_cuda(), torch.are_deterministic_algorithms_enabled()
        # `sdpa_kernel(FLASH_ATTENTION)` turns cuDNN off too, but asks for a fused kernel, and we have no other.
        is_allowed = torch.backends.cuda.cudnn_sdp_enabled() or not torch.backends.cuda.math_sdp_enabled()
        fuses = has_fused_attention and is_allowed and not is_deterministic
        return cls(**vars(base), fuses_attention=fuses, is_deterministic=is_deterministic)
