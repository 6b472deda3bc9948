"""Runs the tests that connect to Ray in processes of their own.

Ray replaces a process's signal handlers, and ends one that it believes has lost its cluster.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ON_RAY


@pytest.mark.long
@pytest.mark.parametrize("file", ON_RAY)
def test_on_ray(file):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent / file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
