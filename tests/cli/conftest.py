from tests.support.command import command, save, signalled, train  # noqa: F401 (fixtures)
