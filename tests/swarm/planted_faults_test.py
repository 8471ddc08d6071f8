"""The simulation catches faults that are planted in a copy of the membership protocol."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = "gradwire/swarm/membership.hpp"
MAIN = """
#include <iostream>
#include "swarm/simulation.hpp"
int main() try {
  simulation::Coverage seen;
  for (std::uint64_t seed = 0; seed < 100'000; ++seed) simulation::Schedule(gradwire::detail::mix64(seed), seen).run();
} catch (const std::exception& error) {
  std::cout << error.what();
}
"""

# What is wrong, the right code, and the wrong code.
FAULTS = (
    ("either half is a quorum", "(twice == members.size() && counts(members.front()))", "twice == members.size()"),
    ("a frozen member votes", "return phase_ == Phase::member && !own_.frozen;", "return phase_ == Phase::member;"),
    ("one vote commits", "std::ranges::min_element(votes_,", "std::ranges::max_element(votes_,"),
    ("a change undoes what all have voted for", "std::min(next.committed, standing.voted)", "std::min(next.committed, committed_)"),
    ("a change commits what one has voted for", "std::min(next.committed, standing.voted)", "std::max(committed_, standing.voted)"),
    ("a proposer ignores what was accepted", "if (!proposal.value) proposal.value =", "proposal.value ="),
    ("a promise is not kept", "if (head.promised < promised_) {", "if (false) {"),
    ("a decision needs no quorum", "if (membership_.is_quorum([&](MemberId member) { return proposal.accepts.contains(member); }))", "if (true)"),
    ("old votes count", "if (head.number < membership_.number) return send(", "if (head.number < membership_.number) send("),
    ("a newcomer enters without all votes", "joiner != 0 && all_of(next.members, admits)", "joiner != 0"),
    ("a lost message is not repeated", "proposal_ ? repeat_proposal() : broadcast(Kind::status);", ""),
)


class PlantedFaults(unittest.TestCase):
    def test_each_is_caught(self):
        protocol = (ROOT / "include" / HEADER).read_text(encoding="utf-8")
        for fault, right, wrong in FAULTS:
            with self.subTest(fault), tempfile.TemporaryDirectory() as folder:
                self.assertEqual(protocol.count(right), 1)
                Path(folder, HEADER).parent.mkdir(parents=True)
                Path(folder, HEADER).write_text(protocol.replace(right, wrong), encoding="utf-8")
                subprocess.run([os.environ["CXX"], "-std=c++20", "-O1", f"-I{folder}", f"-I{ROOT}/include", f"-I{ROOT}/tests", "-xc++", "-", "-o", f"{folder}/run"],
                               input=MAIN, text=True, check=True)
                finding = subprocess.run([f"{folder}/run"], stdout=subprocess.PIPE, text=True, check=True).stdout
                print(f"{fault}: {finding}")
                self.assertTrue(finding)


if __name__ == "__main__":
    unittest.main()
