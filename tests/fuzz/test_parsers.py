import re
import subprocess
import sys

from tests.fuzz.parsers import PARSERS


def test_only_typed_errors_come_out_of_the_parsers():
    command = [sys.executable, "-m", "tests.fuzz", "--cases=300"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    # With none taken the sample itself would be invalid, and with none refused it would be undamaged.
    assert re.findall(r"(\w+): [1-9]\d* taken, [1-9]\d* refused", result.stdout) == list(PARSERS)
