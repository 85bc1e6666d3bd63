import subprocess
import sys


def test_a_command_does_not_wait_for_libraries_that_it_may_not_need():
    script = "import sys, fedekd_app.cli.main; print(*{'torch', 'flwr', 'pandas', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
