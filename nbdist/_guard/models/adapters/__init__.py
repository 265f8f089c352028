"""One adapter for each kind of training state. It knows how that kind is laid out, and how to reset it."""

from nbdist._guard.models.adapters.accelerate import Accelerate
from nbdist._guard.models.adapters.base import Adapter
from nbdist._guard.models.adapters.ddp import Ddp
from nbdist._guard.models.adapters.deepspeed import DeepSpeed
from nbdist._guard.models.adapters.fsdp1 import Fsdp1
from nbdist._guard.models.adapters.fsdp2 import Fsdp2
from nbdist._guard.models.adapters.lightning import Lightning
from nbdist._guard.models.adapters.pipelines import Pipelines
from nbdist._guard.models.adapters.scalers import Scalers

ADAPTERS: tuple[Adapter, ...] = (
    Pipelines(),
    Fsdp2(),
    Fsdp1(),
    Ddp(),
    Scalers(),
    Accelerate(),
    DeepSpeed(),
    Lightning(),
)
"""If several adapters give the layout of one parameter, the last one counts."""
