import pytest
from strategy import apis


@pytest.fixture(params=[apis.run_message_round, apis.run_numpy_round, apis.run_legacy_round])
def run_round(request):
    return request.param
