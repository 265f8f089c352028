import os

import pytest

from nbdist._launch.placement import visible_devices
from nbdist._machine.survey import survey_host


@pytest.fixture(scope="session")
def gpus():
    count = len(visible_devices(survey_host(), os.environ))
    if not count:
        (pytest.fail if os.environ.get("NBDIST_NEEDS_GPU") else pytest.skip)("needs a GPU, and a CUDA build of torch")
    return count


@pytest.fixture
def gpu_pool(gpus, warm_pool):
    """`gpu_pool(2, [0])` gives two ranks on the first GPU."""

    def get(size, gpu_ids):
        if max(gpu_ids) >= gpus:
            pytest.skip(f"needs {max(gpu_ids) + 1} GPUs")
        visible = ",".join(device.token for device in visible_devices(survey_host(), os.environ))
        return warm_pool(size, gpu_ids=tuple(gpu_ids), env={"CUDA_VISIBLE_DEVICES": visible})

    return get
