def pytest_ignore_collect(config):
    """These modules import the exporters, which only `make test-pretrained` installs."""
    return None if config.option.markexpr == "pretrained" else True
