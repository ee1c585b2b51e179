import copy

import pytest
import torch
import toys
from helpers import fit
from research import Backboned


@pytest.mark.parametrize("cause", ["overflow", "nothing to count"])
def test_a_skipped_update_changes_nothing(cause):
    data, model = toys.Points(8), Backboned()
    if cause == "overflow":
        data.x[0] = 1e6
    else:
        data.y[:] = -100
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(Exception, match="50 updates in a row"):
        fit("run", f"hardware.precision={'fp16' if cause == 'overflow' else 'fp32'}", model=model, train_data=data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
