"""The examples that need no downloaded data."""

import pytest

from examples import autoencoder, penguins


def test_penguins(tmp_path, capsys):
    penguins.main(tmp_path / "picture.png")
    assert "3 clusters among 342 penguins" in capsys.readouterr().out
    assert (tmp_path / "picture.png").stat().st_size > 10_000


@pytest.mark.slow
def test_a_mixture_prior_improves_an_autoencoder():
    normal_loss, mixture_loss, rand_index = autoencoder.main()
    assert mixture_loss < normal_loss and rand_index > 0.8
