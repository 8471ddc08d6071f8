"""What nvcc makes of the kernels of the benchmark, whose PTX the environment names."""

import os
import re
import unittest
from pathlib import Path

KERNELS = dict(re.findall(r"\.entry (\w+)(.*?)^}", Path(os.environ["PTX"]).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


class Ptx(unittest.TestCase):
    def each(self, *kinds):
        for kind in kinds:
            found = [(name, code) for name, code in KERNELS.items() if kind + "Kernel" in name]
            self.assertTrue(found, kind)
            yield from found

    def test_streaming_kernels_load_128_bits_at_once(self):
        for name, code in self.each("ForEach", "Sum", "ForEachIf", "EncodeBlocks", "AddBlocks", "Histogram", "Mark"):
            self.assertTrue(re.search(r"\bld\.(global\.)?(nc\.)?v4\.[ubf]32", code), name)

    def test_they_store_128_bits_at_once(self):
        for name, code in self.each("ForEach", "Sum", "ForEachIf", "EncodeBlocks", "AddBlocks"):
            self.assertTrue(re.search(r"\bst\.global\.(wb\.)?v4\.[ubf]32", code), name)

    def test_no_kernel_has_a_floating_atomic_or_an_array_outside_registers(self):
        for name, code in self.each(""):
            self.assertEqual(re.findall(r"\b(?:atom|red)\.\S*f(?:16|32|64)", code), [], name)
            # is_finite passes one word through memory on purpose.
            self.assertLessEqual(sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", code))), 8, name)


if __name__ == "__main__":
    unittest.main()
