"""Writes ONNX's own node tests as test folders: export_node_tests.py FOLDER."""

import argparse
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests


def write_value(value: object, path: Path) -> None:
    """Writes a tensor. Other values are left out, since their models are refused."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = numpy_helper.from_array(np.asarray(value))
    if isinstance(value, onnx.TensorProto):
        path.write_bytes(value.SerializeToString())


def write_test(test: TestCase, folder: Path) -> None:
    assert test.model is not None and test.data_sets is not None
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(test.model.SerializeToString())
    (folder / "tolerance.txt").write_text(f"{test.rtol} {test.atol}\n")
    for number, (inputs, outputs) in enumerate(test.data_sets):
        data = folder / f"test_data_set_{number}"
        data.mkdir()
        for role, values in (("input", inputs), ("output", outputs)):
            for position, value in enumerate(values):
                write_value(value, data / f"{role}_{position}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the test folders go")
    folder: Path = parser.parse_args().folder
    # The tests overflow and divide by zero on purpose.
    warnings.simplefilter("ignore")
    tests = load_model_tests(kind="node")
    if not tests:
        raise SystemExit("onnx gave no node tests")
    for test in tests:
        shutil.rmtree(folder / test.name, ignore_errors=True)
        write_test(test, folder / test.name)
    print(f"wrote {len(tests)} tests of onnx {onnx.__version__} to {folder}")


if __name__ == "__main__":
    main()
