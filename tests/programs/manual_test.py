"""The manual's links lead somewhere, its reference lists every public name, and its tutorial quotes a real program."""

import re
import textwrap
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DECLARATION = re.compile(r"(?:struct|class|concept|using|enum class) (?:alignas\(.*?\) )?(\w+)|inline constexpr \S+ (\w+) =|(?!template|static_assert)\w[^(=]*? (\w+)\(")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))}


def public_names(header):
    """Those declared directly in the namespace gradwire, which clang-format leaves at the margin."""
    namespaces = []
    for line in header.read_text(encoding="utf-8").splitlines():
        if opened := re.match(r"namespace ?(\S*) \{", line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif namespaces == ["gradwire"] and (declared := DECLARATION.match(line)):
            yield declared[declared.lastindex]


class Manual(unittest.TestCase):
    def test_links(self):
        for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
            for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", prose(page)):
                target = page.parent / path if path else page
                self.assertTrue(target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}")

    def test_the_readme_leads_to_every_page(self):
        linked = set(re.findall(r"\]\(docs/([^#)]*)", prose(ROOT / "README.md")))
        self.assertEqual({page.name for page in ROOT.glob("docs/*.md")} - linked, set())

    def test_the_tutorial_quotes_its_program(self):
        quoted = re.search(r"(?ms)^```cpp\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"))[1]
        self.assertIn(textwrap.indent(quoted, "  "), (ROOT / "examples/tutorial.cpp").read_text(encoding="utf-8"))

    def test_the_reference_is_whole(self):
        public = {name for header in ROOT.glob("include/**/*.*") for name in public_names(header)}
        self.assertLessEqual({"DataParallel", "run_threads", "Codec", "codec_specs"}, public)
        self.assertEqual(public - set(re.findall(r"`(\w+)", prose(ROOT / "docs/reference.md"))), set())


if __name__ == "__main__":
    unittest.main()
