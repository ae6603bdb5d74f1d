import pytest

from flashinfer_moe.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command that must end with `status`, and returns its stdout and stderr."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert ending.value.code == status, output
        return output

    return run
