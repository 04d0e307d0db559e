"""Runs mpi4py's tests, and writes each rank's results to a file of its own.

mpi4py_suite.py RESULTS_DIRECTORY mpi4py/test/main.py [OPTION...]
"""

import json
import runpy
import sys
import unittest
from pathlib import Path

results = Path(sys.argv[1])
sys.argv = sys.argv[2:]
sys.dont_write_bytecode = True


class Recorder(unittest.TextTestResult):
    passed = 0

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed += 1

    def stopTestRun(self):
        from mpi4py import MPI

        failed = {getattr(test, "test_case", test).id() for test, _ in self.errors + self.failures}
        summary = {"passed": self.passed, "skipped": len(self.skipped), "failed": sorted(failed)}
        (results / f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(summary))

    def wasSuccessful(self):
        # The caller judges the failures. A rank that exited with one would abort the others.
        return True


unittest.TextTestRunner.resultclass = Recorder
runpy.run_path(sys.argv[0], run_name="__main__")
