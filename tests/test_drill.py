import json
import subprocess
import sys

from helpers import ROOT


def test_the_short_drill_kills_each_kind_of_run_and_all_resume_exactly():
    command = [sys.executable, ROOT / "benchmarks/drill.py", "--kills", "6"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    outcome = json.loads(ran.stdout)
    assert outcome["identical"] == outcome["runs"] >= 3
