from nbdist._worker.training.tensors import fingerprint as fingerprint
from nbdist._worker.training.tensors import is_sharded as is_sharded
