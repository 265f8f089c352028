from nbdist._worker.training.adapters.ddp import any_with_comm_hook as any_with_comm_hook
from nbdist._worker.training.adapters.ddp import reset_all

reset_all_ddp = reset_all
