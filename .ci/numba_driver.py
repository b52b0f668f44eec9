"""Runs numba-cuda's own driver tests on the simulator. Each must pass, or fail or be skipped for a known cause."""

import os
import unittest

from numba_kernels import flattened

from cudaly import sim

machine = sim.start(devices=2)  # on import, so that the processes which the tests spawn have it too

SUITE = "numba.cuda.tests.cudadrv"
REQUIRED_SHARE = 0.95  # of those that numba-cuda does not skip
FEWEST_TESTS = 240  # so that a suite which hardly loads cannot pass

# None depends on the driver. The tests that name nvJitLink also want binaries that the wheel lacks.
SKIPS = ("Disabled temporarily", "Requires PR", "Bad triple", "necessary binaries", "NUMBA_CUDA_TEST_BIN", "nvJitLink")
SKIPPED_WITH_NO_REASON = "test_managed_alloc_driver_oversubscribe"
FAULTS = "test_device_arch_specific"  # so it runs last
KNOWN_CAUSES = {
    "test_kernel_with_buffer": "it needs CuPy",
    "test_kernel_with_strided_memory_view": "it needs CuPy",
    "test_set_registers_no_max": "PTX has no register allocation",
    "test_device_arch_specific": "its kernel writes a tensor map into four bytes of shared memory",
}


class Result(unittest.TestResult):
    def addFailure(self, test, err):
        machine.timeline()  # a test that lacks a wait may have left a copy into memory that is about to be freed
        super().addFailure(test, err)


def name_of(test: unittest.TestCase) -> str:
    return getattr(test, "test_case", test).id().removeprefix(f"{SUITE}.")  # a subtest counts for its test


def main() -> None:
    tests = flattened(unittest.defaultTestLoader.loadTestsFromName(SUITE))
    result, suite = Result(), unittest.TestSuite(sorted(tests, key=lambda test: test.id().endswith(FAULTS)))
    expected = suite.countTestCases()
    suite.run(result)

    faults = [
        f"{name_of(test)} was skipped: {reason}"
        for test, reason in result.skipped
        if not reason.startswith(SKIPS) and not name_of(test).endswith(SKIPPED_WITH_NO_REASON)
    ]
    failed = {name_of(test): text.strip().rpartition("\n")[2] for test, text in result.failures + result.errors}
    for name, complaint in sorted(failed.items()):
        cause = KNOWN_CAUSES.get(name.rpartition(".")[2])
        print(f"[failed] {name}: {cause or complaint}")
        if cause is None:
            faults.append(f"{name} has no known cause")

    total = result.testsRun - len(result.skipped)
    print(f"{total - len(failed)} of {total} pass. Besides, {len(result.skipped)} skipped.")
    if result.testsRun != expected:
        faults.append(f"only {result.testsRun} of {expected} tests started")
    if total < FEWEST_TESTS:
        faults.append(f"fewer than {FEWEST_TESTS} tests ran")
    if total - len(failed) < REQUIRED_SHARE * total:
        faults.append(f"less than {REQUIRED_SHARE:.0%} pass")
    print("FAILED: " + "; ".join(faults) if faults else "Each failure has a known cause.", flush=True)
    os._exit(bool(faults))  # after that fault, each of numba's finalizers would print a traceback


if __name__ == "__main__":
    main()
