import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def forget_the_accelerator():
    """Accelerate keeps its settings in the process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
