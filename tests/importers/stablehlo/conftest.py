import pytest


@pytest.fixture
def in_process(monkeypatch):
    """Spares a process for each module, where what is tested is the conversion."""
    from asyncflow.importers.stablehlo import generic_form, opening

    monkeypatch.setattr(opening, "_printed", generic_form.generic_form)
