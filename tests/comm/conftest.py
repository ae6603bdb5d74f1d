import pytest

from tests.comm.cases import workspace_for


@pytest.fixture
def workspace():
    """Of one rank, for any 16-bit call of the tests."""
    workspace = workspace_for(1024, 8192)
    yield workspace
    workspace.destroy()
