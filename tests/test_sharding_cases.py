"""Several devices and real processes reach the result of one device."""

import numpy as np
import pytest

from tests.scaling_helpers import launch, outputs, results

pytestmark = pytest.mark.slow


def test_devices_and_processes_reach_the_same_fits():
    (single,) = results(launch("fits"))
    assert len(set(single["mixture"]["rows"])) == 7
    assert set(single["updated"]["rows"]) == {7}
    for shares in results(launch("fits", devices=4)), results(launch("fits", processes=2)):
        for name, expected in single.items():
            assert len({share[name]["loss"] for share in shares}) == 1
            assert shares[0][name]["loss"] == pytest.approx(expected["loss"], rel=1e-5), name
            rows = np.concatenate([share[name]["rows"] for share in shares])
            assert np.mean(rows != expected["rows"]) < 1e-4, name


def test_processes_refuse_to_fit_their_own_shares():
    first, second = results(launch("refusals", processes=2))
    for found in first, second:
        assert found["alone"] == 3
        for name in "gradient", "svi", "mcmc":
            assert "cannot be spread over" in found[name]
        assert "Every process passed the same rows" in found["copies"]
        assert "must have the same prior" in found["priors"]
    assert "Process 1 was interrupted or raised" in first["bad"]
    assert "holds inf at row 0" in second["bad"]
    assert first["after"] == second["after"]


def test_a_fit_resumes_after_a_process_dies(tmp_path):
    whole = outputs(launch("checkpointed", tmp_path / "whole", processes=2))
    for victim, how in (1, "SIGKILL"), (0, "SIGINT"):
        path = tmp_path / how
        broken = outputs(launch("checkpointed", path, victim, how, processes=2))
        assert all(status != 0 for status, *_ in broken)
        assert "ProcessError" in broken[1 - victim][2]
        resumed = outputs(launch("checkpointed", path, processes=2))
        for (status, text, _), (_, expected, _) in zip(resumed, whole, strict=True):
            assert status == 0
            assert text.splitlines()[-1] == expected.splitlines()[-1]
            assert text.count("step\n") < expected.count("step\n")
