"""One adapter for each kind of training state. It knows how that kind is laid out, and how to reset it."""

from nbdist._training.models.adapters.accelerate import Accelerate
from nbdist._training.models.adapters.base import Adapter
from nbdist._training.models.adapters.ddp import Ddp
from nbdist._training.models.adapters.deepspeed import DeepSpeed
from nbdist._training.models.adapters.fsdp1 import Fsdp1
from nbdist._training.models.adapters.fsdp2 import Fsdp2
from nbdist._training.models.adapters.lightning import Lightning
from nbdist._training.models.adapters.pipelines import Pipelines
from nbdist._training.models.adapters.scalers import Scalers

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
